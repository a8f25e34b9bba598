// RUN: itc-opt %s --canonicalize | filecheck %s

// CHECK-LABEL: @implicit(
// CHECK-NEXT: itc.add %x, %y
// CHECK-NEXT: func.return
func.func @implicit(%x: tensor<2x3xf32>, %y: tensor<3xf32>) -> tensor<2x3xf32> {
  %0 = itc.broadcast %y : (tensor<3xf32>) -> tensor<2x3xf32>
  %1 = itc.add %x, %0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return %1 : tensor<2x3xf32>
}

// CHECK-LABEL: @sinks(
// CHECK-NEXT: itc.exp %x
// CHECK-NEXT: itc.reshape
// CHECK-NEXT: itc.broadcast
// CHECK-NEXT: func.return
func.func @sinks(%x: tensor<3xf32>) -> tensor<3x2xf32> {
  %0 = itc.broadcast %x : (tensor<3xf32>) -> tensor<2x3xf32>
  %1 = itc.exp %0 : tensor<2x3xf32>
  %2 = itc.transpose %1 [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  func.return %2 : tensor<3x2xf32>
}

// CHECK-LABEL: @reshape_mixes_the_axes(
// CHECK-NEXT: itc.broadcast
// CHECK-NEXT: itc.reshape
// CHECK: func.return
func.func @reshape_mixes_the_axes(%x: tensor<3xf32>) -> tensor<6xf32> {
  %0 = itc.broadcast %x : (tensor<3xf32>) -> tensor<2x3xf32>
  %1 = itc.reshape %0 : (tensor<2x3xf32>) -> tensor<6xf32>
  func.return %1 : tensor<6xf32>
}

// CHECK-LABEL: @padding_mask_stays_small(
// CHECK-NEXT: itc.reshape %m
// CHECK-NEXT: itc.attention
// CHECK-SAME: tensor<2x1x1x3xi1>
// CHECK: func.return
func.func @padding_mask_stays_small(%q: tensor<2x1x3x2xf32>, %m: tensor<2x3xi1>) -> tensor<2x1x3x2xf32> {
  %0 = itc.constant dense<[[[[0, 1, 2]]], [[[3, 4, 5]]]]> : tensor<2x1x1x3xi64>
  %1 = itc.broadcast %0 : (tensor<2x1x1x3xi64>) -> tensor<2x1x3x3xi64>
  %2 = itc.reshape %m : (tensor<2x3xi1>) -> tensor<6xi1>
  %3 = itc.gather %2, %1 axis 0 : (tensor<6xi1>, tensor<2x1x3x3xi64>) -> tensor<2x1x3x3xi1>
  %4 = itc.constant dense<true> : tensor<3x1xi1>
  %5 = itc.and %4, %3 : (tensor<3x1xi1>, tensor<2x1x3x3xi1>) -> tensor<2x1x3x3xi1>
  %6 = itc.attention %q, %q, %q, %5 scale 1.0 : (tensor<2x1x3x2xf32>, tensor<2x1x3x2xf32>, tensor<2x1x3x2xf32>, tensor<2x1x3x3xi1>) -> tensor<2x1x3x2xf32>
  func.return %6 : tensor<2x1x3x2xf32>
}

// CHECK-LABEL: @triangle_becomes_causal(
// CHECK-NEXT: itc.attention %q, %q, %q, %m scale 1.0 causal
// CHECK: func.return
func.func @triangle_becomes_causal(%q: tensor<1x1x2x2xf32>, %m: tensor<2xi1>) -> tensor<1x1x2x2xf32> {
  %0 = itc.constant dense<[[true, false], [true, true]]> : tensor<2x2xi1>
  %1 = itc.and %0, %m : (tensor<2x2xi1>, tensor<2xi1>) -> tensor<2x2xi1>
  %2 = itc.attention %q, %q, %q, %1 scale 1.0 : (tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<2x2xi1>) -> tensor<1x1x2x2xf32>
  func.return %2 : tensor<1x1x2x2xf32>
}

// CHECK-LABEL: @other_triangle_stays(
// CHECK: itc.attention %q, %q, %q, %0 scale 1.0 :
// CHECK: func.return
func.func @other_triangle_stays(%q: tensor<1x1x2x2xf32>) -> tensor<1x1x2x2xf32> {
  %0 = itc.constant dense<[[true, true], [false, true]]> : tensor<2x2xi1>
  %1 = itc.attention %q, %q, %q, %0 scale 1.0 : (tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<2x2xi1>) -> tensor<1x1x2x2xf32>
  func.return %1 : tensor<1x1x2x2xf32>
}
