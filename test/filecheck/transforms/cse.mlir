// RUN: itc-opt %s --cse | filecheck %s

// CHECK-LABEL: @identical_ops(
// CHECK: itc.constant
// CHECK-NEXT: itc.add
// CHECK-NEXT: func.return %1, %1
func.func @identical_ops(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = itc.constant dense<2.0> : tensor<f32>
  %1 = itc.add %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.add %x, %2 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1, %3 : tensor<2xf32>, tensor<2xf32>
}

// CHECK-LABEL: @dead_op(
// CHECK-NEXT: func.return %x
func.func @dead_op(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.neg %x : tensor<2xf32>
  %1 = itc.exp %0 : tensor<2xf32>
  func.return %x : tensor<2xf32>
}

// CHECK-LABEL: @other_properties(
// CHECK: itc.softmax
// CHECK-NEXT: itc.softmax
// CHECK: func.return
func.func @other_properties(%x: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>) {
  %0 = itc.softmax %x axis 0 : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %1 = itc.softmax %x axis 1 : (tensor<2x2xf32>) -> tensor<2x2xf32>
  func.return %0, %1 : tensor<2x2xf32>, tensor<2x2xf32>
}

// CHECK-LABEL: @other_result_type(
// CHECK: itc.reshape
// CHECK-NEXT: itc.reshape
// CHECK: func.return
func.func @other_result_type(%x: tensor<4xf32>) -> (tensor<2x2xf32>, tensor<1x4xf32>) {
  %0 = itc.reshape %x : (tensor<4xf32>) -> tensor<2x2xf32>
  %1 = itc.reshape %x : (tensor<4xf32>) -> tensor<1x4xf32>
  func.return %0, %1 : tensor<2x2xf32>, tensor<1x4xf32>
}

// CHECK-LABEL: @zeros_of_both_signs(
// CHECK: itc.div
// CHECK: itc.div
// CHECK: func.return
func.func @zeros_of_both_signs(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.div %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %2 = itc.constant dense<-0.0> : tensor<f32>
  %3 = itc.div %x, %2 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1, %3 : tensor<2xf32>, tensor<2xf32>
}
