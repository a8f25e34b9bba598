// RUN: itc-opt %s --canonicalize | filecheck %s

// CHECK-LABEL: @times_one(
// CHECK-NEXT: func.return %x
func.func @times_one(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.mul %0, %x : (tensor<f32>, tensor<2xf32>) -> tensor<2xf32>
  %2 = itc.constant dense<1.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %4 = itc.constant dense<0.0> : tensor<f32>
  %5 = itc.sub %3, %4 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %5 : tensor<2xf32>
}

// CHECK-LABEL: @plus_zero(
// CHECK-NEXT: itc.softmax %x
// CHECK: func.return
func.func @plus_zero(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.add %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %2 = itc.softmax %1 axis 0 : (tensor<2xf32>) -> tensor<2xf32>
  func.return %2 : tensor<2xf32>
}

// CHECK-LABEL: @sign_of_zero_is_seen(
// CHECK: itc.add
// CHECK: func.return
func.func @sign_of_zero_is_seen(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.constant dense<0.0> : tensor<f32>
  %2 = itc.add %x, %1 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %3 = itc.div %0, %2 : (tensor<f32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %3 : tensor<2xf32>
}

// CHECK-LABEL: @times_zero_keeps_nan(
// CHECK: itc.mul
// CHECK: func.return
func.func @times_zero_keeps_nan(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.mul %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @one_grows_the_shape(
// CHECK-NOT: itc.mul
// CHECK: itc.broadcast
// CHECK: func.return
func.func @one_grows_the_shape(%x: tensor<2xf32>) -> tensor<2x2xf32> {
  %0 = itc.constant dense<1.0> : tensor<2x1xf32>
  %1 = itc.mul %x, %0 : (tensor<2xf32>, tensor<2x1xf32>) -> tensor<2x2xf32>
  func.return %1 : tensor<2x2xf32>
}

// CHECK-LABEL: @clamp_to_relu(
// CHECK-NEXT: itc.relu %x
// CHECK: func.return
func.func @clamp_to_relu(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.clamp %x low 0.0 : tensor<2xf32>
  func.return %0 : tensor<2xf32>
}

// CHECK-LABEL: @relu6_stays(
// CHECK-NEXT: itc.clamp
// CHECK: func.return
func.func @relu6_stays(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.clamp %x low 0.0 high 6.0 : tensor<2xf32>
  func.return %0 : tensor<2xf32>
}

// CHECK-LABEL: @square(
// CHECK-NEXT: itc.mul %x, %x
// CHECK: func.return
func.func @square(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<2.0> : tensor<f32>
  %1 = itc.pow %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @root_stays(
// CHECK: itc.pow
// CHECK: func.return
func.func @root_stays(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<0.5> : tensor<f32>
  %1 = itc.pow %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @silu(
// CHECK-NEXT: itc.silu %x
// CHECK: func.return
func.func @silu(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.sigmoid %x : tensor<2xf32>
  %1 = itc.mul %0, %x : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @gate_on_another_value(
// CHECK-NOT: itc.silu
// CHECK: func.return
func.func @gate_on_another_value(%x: tensor<2xf32>, %y: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.sigmoid %y : tensor<2xf32>
  %1 = itc.mul %0, %x : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @lossless_cast(
// CHECK-NEXT: func.return %x
func.func @lossless_cast(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.cast %x : (tensor<2xf32>) -> tensor<2xf64>
  %1 = itc.cast %0 : (tensor<2xf64>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}

// CHECK-LABEL: @rounding_cast_stays(
// CHECK-NEXT: itc.cast
// CHECK-NEXT: itc.cast
// CHECK: func.return
func.func @rounding_cast_stays(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.cast %x : (tensor<2xf32>) -> tensor<2xf16>
  %1 = itc.cast %0 : (tensor<2xf16>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}
