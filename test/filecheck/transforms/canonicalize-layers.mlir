// RUN: itc-opt %s --canonicalize | filecheck %s

// CHECK-LABEL: @zero_padding(
// CHECK-NOT: itc.pad
// CHECK: itc.conv %x, {{.*}} padding [2, 1, 1, 3]
// CHECK: func.return
func.func @zero_padding(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x6x7xf32> {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.pad %x, %0 padding [0, 0, 1, 0, 0, 0, 0, 2] : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x4x5xf32>
  %2 = itc.constant dense<[[[[1.0]], [[1.0]]], [[[-1.5]], [[0.25]]]]> : tensor<2x2x1x1xf32>
  %3 = itc.conv %1, %2 padding [1, 1, 1, 1] : (tensor<1x2x4x5xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x6x7xf32>
  func.return %3 : tensor<1x2x6x7xf32>
}

// CHECK-LABEL: @padding_with_ones(
// CHECK: itc.pad
// CHECK: func.return
func.func @padding_with_ones(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x4x5xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.pad %x, %0 padding [0, 0, 1, 0, 0, 0, 0, 2] : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x4x5xf32>
  %2 = itc.constant dense<[[[[2.0]], [[-0.25]]], [[[0.5]], [[-0.25]]]]> : tensor<2x2x1x1xf32>
  %3 = itc.conv %1, %2 : (tensor<1x2x4x5xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x4x5xf32>
  func.return %3 : tensor<1x2x4x5xf32>
}

// CHECK-LABEL: @padding_of_channels(
// CHECK: itc.pad
// CHECK: func.return
func.func @padding_of_channels(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x5xf32> {
  %0 = itc.constant dense<0.0> : tensor<f32>
  %1 = itc.pad %x, %0 padding [0, 1, 0, 0, 0, 0, 0, 2] : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x3x3x5xf32>
  %2 = itc.constant dense<[[[[1.5]], [[1.5]], [[1.25]]], [[[1.25]], [[-0.5]], [[0.25]]]]> : tensor<2x3x1x1xf32>
  %3 = itc.conv %1, %2 : (tensor<1x3x3x5xf32>, tensor<2x3x1x1xf32>) -> tensor<1x2x3x5xf32>
  func.return %3 : tensor<1x2x3x5xf32>
}

// CHECK-LABEL: @global_pool(
// CHECK-NEXT: itc.reduce "mean" %x axes [2, 3]
// CHECK: func.return
func.func @global_pool(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x1x1xf32> {
  %0 = itc.adaptive_avg_pool %x : (tensor<1x2x3x3xf32>) -> tensor<1x2x1x1xf32>
  func.return %0 : tensor<1x2x1x1xf32>
}

// CHECK-LABEL: @even_pool(
// CHECK-NEXT: itc.avg_pool %x size [2, 3] stride [2, 3]
// CHECK: func.return
func.func @even_pool(%x: tensor<1x1x4x6xf32>) -> tensor<1x1x2x2xf32> {
  %0 = itc.adaptive_avg_pool %x : (tensor<1x1x4x6xf32>) -> tensor<1x1x2x2xf32>
  func.return %0 : tensor<1x1x2x2xf32>
}

// CHECK-LABEL: @uneven_pool(
// CHECK-NEXT: itc.adaptive_avg_pool
// CHECK: func.return
func.func @uneven_pool(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x2x2xf32> {
  %0 = itc.adaptive_avg_pool %x : (tensor<1x2x3x3xf32>) -> tensor<1x2x2x2xf32>
  func.return %0 : tensor<1x2x2x2xf32>
}

// CHECK-LABEL: @constant_matrix(
// CHECK-NOT: itc.matmul
// CHECK: itc.linear
// CHECK: func.return
func.func @constant_matrix(%x: tensor<2x3x2xf32>) -> tensor<2x3x4xf32> {
  %0 = itc.reshape %x : (tensor<2x3x2xf32>) -> tensor<6x2xf32>
  %1 = itc.constant dense<[[-0.25, -1.5, -1.25, 1.5], [-1.75, 0.5, 1.75, 0.25]]> : tensor<2x4xf32>
  %2 = itc.matmul %0, %1 : (tensor<6x2xf32>, tensor<2x4xf32>) -> tensor<6x4xf32>
  %3 = itc.constant dense<[[1.0], [1.0], [1.0], [1.0], [1.0], [2.0]]> : tensor<6x1xf32>
  %4 = itc.add %2, %3 : (tensor<6x4xf32>, tensor<6x1xf32>) -> tensor<6x4xf32>
  %5 = itc.reshape %4 : (tensor<6x4xf32>) -> tensor<2x3x4xf32>
  func.return %5 : tensor<2x3x4xf32>
}

// CHECK-LABEL: @batch_of_matrices(
// CHECK: itc.matmul
// CHECK: func.return
func.func @batch_of_matrices(%x: tensor<2x3x2xf32>) -> tensor<2x3x2xf32> {
  %0 = itc.constant dense<[[[0.25, -0.75], [-2.0, 1.75]], [[-1.0, 0.25], [1.5, -0.5]]]> : tensor<2x2x2xf32>
  %1 = itc.matmul %x, %0 : (tensor<2x3x2xf32>, tensor<2x2x2xf32>) -> tensor<2x3x2xf32>
  func.return %1 : tensor<2x3x2xf32>
}

// CHECK-LABEL: @reshapes_around_linear(
// CHECK-NOT: itc.reshape
// CHECK: itc.linear %x
// CHECK-NEXT: func.return
func.func @reshapes_around_linear(%x: tensor<2x3x2xf32>) -> tensor<2x3x3xf32> {
  %0 = itc.reshape %x : (tensor<2x3x2xf32>) -> tensor<6x2xf32>
  %1 = itc.constant dense<[[-0.75, -1.0], [1.75, 1.25], [1.0, -2.0]]> : tensor<3x2xf32>
  %2 = itc.linear %0, %1 : (tensor<6x2xf32>, tensor<3x2xf32>) -> tensor<6x3xf32>
  %3 = itc.reshape %2 : (tensor<6x3xf32>) -> tensor<2x3x3xf32>
  func.return %3 : tensor<2x3x3xf32>
}

// CHECK-LABEL: @scale_and_shift(
// CHECK: itc.conv
// CHECK-NEXT: func.return
func.func @scale_and_shift(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[1.25]], [[1.0]]]> : tensor<2x1x1xf32>
  %1 = itc.constant dense<[[[[1.25]], [[-1.25]]], [[[1.0]], [[0.75]]]]> : tensor<2x2x1x1xf32>
  %2 = itc.conv %x, %1 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %3 = itc.mul %0, %2 : (tensor<2x1x1xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %4 = itc.constant dense<[[[[-1.0]], [[1.5]]]]> : tensor<1x2x1x1xf32>
  %5 = itc.sub %3, %4 : (tensor<1x2x3x3xf32>, tensor<1x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  func.return %5 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @scale_along_width(
// CHECK: itc.mul
// CHECK: func.return
func.func @scale_along_width(%x: tensor<1x2x2x2xf32>) -> tensor<1x2x2x2xf32> {
  %0 = itc.constant dense<[[[[0.5]], [[-0.25]]], [[[0.5]], [[-0.25]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x2x2xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x2x2xf32>
  %2 = itc.constant dense<[2.0, 3.0]> : tensor<2xf32>
  %3 = itc.mul %1, %2 : (tensor<1x2x2x2xf32>, tensor<2xf32>) -> tensor<1x2x2x2xf32>
  func.return %3 : tensor<1x2x2x2xf32>
}

// CHECK-LABEL: @infinite_scale(
// CHECK: itc.mul
// CHECK: func.return
func.func @infinite_scale(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[-1.5, -2.0], [-0.25, -0.25]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.constant dense<"0x0000807F"> : tensor<f32>
  %3 = itc.mul %1, %2 : (tensor<3x2xf32>, tensor<f32>) -> tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @subtracted_from_a_constant(
// CHECK: itc.sub
// CHECK: func.return
func.func @subtracted_from_a_constant(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[-0.25, -1.5]> : tensor<2xf32>
  %1 = itc.constant dense<[[-1.0, -0.25], [0.5, 0.25]]> : tensor<2x2xf32>
  %2 = itc.linear %x, %1 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %3 = itc.sub %0, %2 : (tensor<2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @conv_3d(
// CHECK: itc.conv {{.*}} groups 2 : (tensor<6x8x3x3xf32>, tensor<2x4x1x2xf32>
// CHECK: func.return
func.func @conv_3d(%x: tensor<2x4x5x3x3xf32>) -> tensor<2x2x3x4x2xf32> {
  %0 = itc.constant dense<[[[[[0.75, -1.75]], [[-0.5, 0.75]]], [[[-0.5, -0.75]], [[1.0, -1.75]]]], [[[[-0.75, -1.5]], [[-1.75, 0.5]]], [[[-1.5, -1.75]], [[-0.75, 1.75]]]]]> : tensor<2x2x2x1x2xf32>
  %1 = itc.constant dense<[-2.0, 0.5]> : tensor<2xf32>
  %2 = itc.conv %x, %0, %1 stride [2, 1, 1] padding [1, 0, 0, 2, 1, 0] dilation [2, 1, 1] groups 2 : (tensor<2x4x5x3x3xf32>, tensor<2x2x2x1x2xf32>, tensor<2xf32>) -> tensor<2x2x3x4x2xf32>
  func.return %2 : tensor<2x2x3x4x2xf32>
}
