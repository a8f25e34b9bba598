// RUN: itc-opt %s --assign-layouts | filecheck %s

// CHECK-LABEL: @between_convolutions(
// CHECK: itc.neg
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 3, 1>}
// CHECK: itc.conv
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 3, 1>}
// CHECK: itc.relu
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 3, 1>}
// CHECK-NOT: itc.layout
// CHECK: func.return
func.func @between_convolutions(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x1xf32> {
  %0 = itc.neg %x : tensor<1x2x3x3xf32>
  %1 = itc.constant dense<[[[[1.75]], [[-1.25]]], [[[-1.25]], [[0.25]]]]> : tensor<2x2x1x1xf32>
  %2 = itc.conv %0, %1 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %3 = itc.relu %2 : tensor<1x2x3x3xf32>
  %4 = itc.reduce "mean" %3 axes [3] : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x1xf32>
  func.return %4 : tensor<1x2x3x1xf32>
}

// CHECK-LABEL: @follows_through_a_slice(
// CHECK: itc.concat
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 3, 1>}
// CHECK: func.return
func.func @follows_through_a_slice(%x: tensor<1x2x3x3xf32>) -> tensor<1x4x2x2xf32> {
  %0 = itc.constant dense<[[[[-1.0]], [[1.25]]], [[[1.25]], [[-0.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.slice %1 start [0, 0, 0, 0] : (tensor<1x2x3x3xf32>) -> tensor<1x2x2x2xf32>
  %3 = itc.concat %2, %2 axis 1 : (tensor<1x2x2x2xf32>, tensor<1x2x2x2xf32>) -> tensor<1x4x2x2xf32>
  %4 = itc.softmax %3 axis 1 : (tensor<1x4x2x2xf32>) -> tensor<1x4x2x2xf32>
  func.return %4 : tensor<1x4x2x2xf32>
}

// CHECK-LABEL: @patches_become_rows(
// CHECK: itc.conv
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 3, 1>}
// CHECK-NOT: itc.layout
// CHECK: func.return
func.func @patches_become_rows(%x: tensor<1x2x3x3xf32>) -> tensor<1x9x2xf32> {
  %0 = itc.constant dense<[[[[1.5]], [[1.25]]], [[[1.5]], [[-0.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.reshape %1 : (tensor<1x2x3x3xf32>) -> tensor<1x2x9xf32>
  %3 = itc.transpose %2 [0, 2, 1] : (tensor<1x2x9xf32>) -> tensor<1x9x2xf32>
  %4 = itc.neg %3 : tensor<1x9x2xf32>
  %5 = itc.softmax %4 axis 2 : (tensor<1x9x2xf32>) -> tensor<1x9x2xf32>
  func.return %5 : tensor<1x9x2xf32>
}

// CHECK-LABEL: @attention_heads(
// CHECK: itc.attention
// CHECK-SAME: {itc.layout = array<i64: 0, 2, 1, 3>}
// CHECK: func.return
func.func @attention_heads(%x: tensor<1x2x3x4xf32>) -> tensor<1x3x2x4xf32> {
  %0 = itc.attention %x, %x, %x scale 0.5 : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  %1 = itc.transpose %0 [0, 2, 1, 3] : (tensor<1x2x3x4xf32>) -> tensor<1x3x2x4xf32>
  func.return %1 : tensor<1x3x2x4xf32>
}

// CHECK-LABEL: @transpose_moves_the_last_axis(
// CHECK-NOT: itc.layout
// CHECK: func.return
func.func @transpose_moves_the_last_axis(%x: tensor<2x3x2xf32>) -> tensor<2x2x3xf32> {
  %0 = itc.constant dense<[[-1.0, -0.5], [0.25, -0.25]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<2x3x2xf32>, tensor<2x2xf32>) -> tensor<2x3x2xf32>
  %2 = itc.transpose %1 [0, 2, 1] : (tensor<2x3x2xf32>) -> tensor<2x2x3xf32>
  func.return %2 : tensor<2x2x3xf32>
}

// CHECK-LABEL: @transpose_is_not_the_only_reader(
// CHECK-NOT: itc.layout
// CHECK: func.return
func.func @transpose_is_not_the_only_reader(%x: tensor<2x3x2xf32>) -> (tensor<3x2x2xf32>, tensor<2x3x2xf32>) {
  %0 = itc.constant dense<[[1.5, 1.25], [-0.75, 1.0]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<2x3x2xf32>, tensor<2x2xf32>) -> tensor<2x3x2xf32>
  %2 = itc.transpose %1 [1, 0, 2] : (tensor<2x3x2xf32>) -> tensor<3x2x2xf32>
  func.return %2, %1 : tensor<3x2x2xf32>, tensor<2x3x2xf32>
}
