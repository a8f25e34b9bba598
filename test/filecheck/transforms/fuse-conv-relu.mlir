// RUN: itc-opt %s --fuse-conv-relu | filecheck %s

// CHECK-LABEL: @fires(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @fires(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[-1.25]], [[1.0]]], [[[0.5]], [[1.25]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @other_activation(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @other_activation(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[1.25]], [[-0.75]]], [[[-0.75]], [[-1.0]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.tanh %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @other_producer(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @other_producer(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[-0.25, -0.5], [1.0, -0.75]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.relu %1 : tensor<3x2xf32>
  func.return %2 : tensor<3x2xf32>
}

// CHECK-LABEL: @batch_norm_between(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @batch_norm_between(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[2.0]], [[1.25]]], [[[-0.5]], [[2.0]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[1.5, 1.75]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[0.75, 2.0]> : tensor<2xf32>
  %5 = itc.constant dense<[0.75, -1.25]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.relu %6 : tensor<1x2x3x3xf32>
  func.return %7 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @second_reader(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @second_reader(%x: tensor<1x2x3x3xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.constant dense<[[[[-0.25]], [[-1.0]]], [[[1.25]], [[0.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2, %1 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}
