// RUN: itc-opt %s --fuse-linear-relu | filecheck %s

// CHECK-LABEL: @fires(
// CHECK: itc.fused
// CHECK-NEXT: itc.linear
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @fires(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[0.75, 1.75], [2.0, 0.75]]> : tensor<2x2xf32>
  %1 = itc.constant dense<[-2.0, 0.5]> : tensor<2xf32>
  %2 = itc.linear %x, %0, %1 : (tensor<3x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  %3 = itc.relu %2 : tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @other_producer(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @other_producer(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[1.0]], [[1.0]]], [[[1.5]], [[-0.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @second_reader(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @second_reader(%x: tensor<3x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>) {
  %0 = itc.constant dense<[[2.0, -1.5], [1.5, -0.5]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.relu %1 : tensor<3x2xf32>
  func.return %2, %1 : tensor<3x2xf32>, tensor<3x2xf32>
}
