// RUN: itc-opt %s --default-pipeline | filecheck %s
// RUN: itc-opt %s --default-pipeline | itc-opt --default-pipeline | filecheck %s

// CHECK-LABEL: @residual_block(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv %x
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK-NEXT: itc.layout = array<i64: 0, 2, 3, 1>
// CHECK-NEXT: itc.reduce
// CHECK: func.return
func.func @residual_block(%x: tensor<1x2x3x3xf32>) -> tensor<1x2xf32> {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.pad %x, %0 padding [0, 0, 1, 0, 0, 0, 0, 2] : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x4x5xf32>
  %2 = itc.constant dense<[[[[-2.0]], [[0.25]]], [[[0.5]], [[2.0]]]]> : tensor<2x2x1x1xf32>
  %3 = itc.conv %1, %2 : (tensor<1x2x4x5xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x4x5xf32>
  %4 = itc.constant dense<[-2.0, 0.75]> : tensor<2xf32>
  %5 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %6 = itc.constant dense<[-1.25, 1.75]> : tensor<2xf32>
  %7 = itc.constant dense<[1.0, -0.5]> : tensor<2xf32>
  %8 = itc.batch_norm %3, %4, %5, %6, %7 epsilon 1.0e-05 : (tensor<1x2x4x5xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x4x5xf32>
  %9 = itc.constant dense<1.0> : tensor<f32>
  %10 = itc.pad %x, %9 padding [0, 0, 1, 0, 0, 0, 0, 2] : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x4x5xf32>
  %11 = itc.add %8, %10 : (tensor<1x2x4x5xf32>, tensor<1x2x4x5xf32>) -> tensor<1x2x4x5xf32>
  %12 = itc.relu %11 : tensor<1x2x4x5xf32>
  %13 = itc.adaptive_avg_pool %12 : (tensor<1x2x4x5xf32>) -> tensor<1x2x1x1xf32>
  %14 = itc.reshape %13 : (tensor<1x2x1x1xf32>) -> tensor<1x2xf32>
  func.return %14 : tensor<1x2xf32>
}

// CHECK-LABEL: @nothing_to_do(
// CHECK-NEXT: itc.exp %x
// CHECK-NEXT: func.return
func.func @nothing_to_do(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.exp %x : tensor<2xf32>
  func.return %0 : tensor<2xf32>
}
