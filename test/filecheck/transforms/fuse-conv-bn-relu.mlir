// RUN: itc-opt %s --fuse-conv-bn-relu | filecheck %s

// CHECK-LABEL: @fires(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK-NOT: itc.batch_norm
// CHECK: func.return
func.func @fires(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[-2.0]], [[-2.0]]], [[[-2.0]], [[0.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[1.75, 1.0]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[-2.0, 0.25]> : tensor<2xf32>
  %5 = itc.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.relu %6 : tensor<1x2x3x3xf32>
  func.return %7 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @without_relu(
// CHECK-NOT: itc.fused
// CHECK: itc.conv
// CHECK-NEXT: func.return
func.func @without_relu(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[-1.0]], [[-2.0]]], [[[0.25]], [[1.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[2.0, 0.5]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[0.75, 0.25]> : tensor<2xf32>
  %5 = itc.constant dense<[-1.0, -0.5]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %6 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @conv_has_a_second_reader(
// CHECK-NOT: itc.fused
// CHECK: itc.batch_norm
// CHECK-NEXT: itc.relu
// CHECK: func.return
func.func @conv_has_a_second_reader(%x: tensor<1x2x3x3xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.constant dense<[[[[1.75]], [[-0.75]]], [[[0.25]], [[-1.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[1.25, -0.25]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[1.25, -1.0]> : tensor<2xf32>
  %5 = itc.constant dense<[0.75, -1.5]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.relu %6 : tensor<1x2x3x3xf32>
  func.return %7, %1 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @norm_has_a_second_reader(
// CHECK-NOT: itc.fused
// CHECK: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: func.return
func.func @norm_has_a_second_reader(%x: tensor<1x2x3x3xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.constant dense<[[[[-0.25]], [[-1.5]]], [[[1.25]], [[1.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[-0.75, 1.5]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<0.75> : tensor<2xf32>
  %5 = itc.constant dense<[1.75, 0.5]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.relu %6 : tensor<1x2x3x3xf32>
  func.return %7, %6 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @relu_comes_first(
// CHECK: itc.yield
// CHECK: itc.batch_norm
// CHECK: func.return
func.func @relu_comes_first(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[-0.25]], [[-0.5]]], [[[0.5]], [[-0.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  %3 = itc.constant dense<[-2.0, 1.75]> : tensor<2xf32>
  %4 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %5 = itc.constant dense<[-1.75, -0.5]> : tensor<2xf32>
  %6 = itc.constant dense<[-0.25, 1.0]> : tensor<2xf32>
  %7 = itc.batch_norm %2, %3, %4, %5, %6 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %7 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @weights_are_arguments(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.sub
// CHECK-NEXT: itc.mul
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
func.func @weights_are_arguments(%x: tensor<1x2x3x3xf32>, %w: tensor<2x2x1x1xf32>, %mean: tensor<2xf32>, %deviation: tensor<2xf32>, %gain: tensor<2xf32>, %bias: tensor<2xf32>) -> tensor<1x2x3x3xf32> {
  %variance = itc.mul %deviation, %deviation : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %0 = itc.conv %x, %w : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %1 = itc.batch_norm %0, %mean, %variance, %gain, %bias epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @weights_are_arith_constants(
// CHECK-NOT: arith.constant
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
func.func @weights_are_arith_constants(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %w = arith.constant dense<[[[[-2.0]], [[1.0]]], [[[1.5]], [[0.5]]]]> : tensor<2x2x1x1xf32>
  %mean = arith.constant dense<[1.75, 1.0]> : tensor<2xf32>
  %variance = arith.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %gain = arith.constant dense<[-2.0, 0.25]> : tensor<2xf32>
  %bias = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %0 = itc.conv %x, %w : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %1 = itc.batch_norm %0, %mean, %variance, %gain, %bias epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @weights_are_parameters(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
func.func @weights_are_parameters(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %w = itc.parameter "w" : tensor<2x2x1x1xf32>
  %mean = itc.parameter "mean" : tensor<2xf32>
  %variance = itc.parameter "variance" : tensor<2xf32>
  %gain = itc.parameter "gain" : tensor<2xf32>
  %bias = itc.parameter "bias" : tensor<2xf32>
  %0 = itc.conv %x, %w : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %1 = itc.batch_norm %0, %mean, %variance, %gain, %bias epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}

{-#
  external_resources: {
    itc: {
      w: "0x40000000000000c00000803f0000c03f0000003f",
      mean: "0x400000000000e03f0000803f",
      variance: "0x400000000000003f0000c03f",
      gain: "0x40000000000000c00000803e",
      bias: "0x400000000000803f00000040"
    }
  }
#-}
