// RUN: itc-opt %s --fuse-and-lay-out | filecheck %s

// CHECK-LABEL: @fuses(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK: itc.layout
// CHECK: func.return
func.func @fuses(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[2.0]], [[0.5]]], [[[-0.5]], [[-0.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @does_not_simplify(
// CHECK: itc.mul
// CHECK: func.return
func.func @does_not_simplify(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.mul %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}
