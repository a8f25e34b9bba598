// RUN: itc-opt %s --fuse-epilogues | filecheck %s

// CHECK-LABEL: @residual_and_clamp(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.clamp
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @residual_and_clamp(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[0.25]], [[1.75]]], [[[-1.25]], [[1.0]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.add %1, %x : (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %3 = itc.clamp %2 low 0.0 high 6.0 : tensor<1x2x3x3xf32>
  func.return %3 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @epilogue_branches(
// CHECK: itc.fused
// CHECK-NEXT: itc.linear
// CHECK-NEXT: itc.tanh
// CHECK-NEXT: itc.neg
// CHECK-NEXT: itc.mul
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @epilogue_branches(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[1.75, -1.5], [-1.25, -1.25]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.tanh %1 : tensor<3x2xf32>
  %3 = itc.neg %1 : tensor<3x2xf32>
  %4 = itc.mul %2, %3 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  func.return %4 : tensor<3x2xf32>
}

// CHECK-LABEL: @later_conv_takes_the_sum(
// CHECK-NOT: itc.fused
// CHECK: itc.conv {{.*}} padding [0, 0, 1, 1]
// CHECK: itc.fused
// CHECK-NEXT: itc.conv {{.*}} padding [1, 1, 0, 0]
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.relu
// CHECK: func.return
func.func @later_conv_takes_the_sum(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x4x4xf32> {
  %0 = itc.constant dense<[[[[-1.5]], [[2.0]]], [[[2.0]], [[0.5]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 padding [0, 0, 1, 1] : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x4x4xf32>
  %2 = itc.constant dense<[[[[1.75]], [[-0.75]]], [[[-1.75]], [[-1.5]]]]> : tensor<2x2x1x1xf32>
  %3 = itc.conv %x, %2 padding [1, 1, 0, 0] : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x4x4xf32>
  %4 = itc.add %1, %3 : (tensor<1x2x4x4xf32>, tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  %5 = itc.relu %4 : tensor<1x2x4x4xf32>
  func.return %5 : tensor<1x2x4x4xf32>
}

// CHECK-LABEL: @earlier_conv_keeps_its_quantize(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.quantize
// CHECK-NEXT: itc.yield
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.dequantize
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @earlier_conv_keeps_its_quantize(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<0.05> : tensor<f32>
  %1 = itc.constant dense<128> : tensor<ui8>
  %2 = itc.constant dense<[[[[-1.5]], [[-1.25]]], [[[0.25]], [[0.25]]]]> : tensor<2x2x1x1xf32>
  %3 = itc.conv %x, %2 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %4 = itc.relu %3 : tensor<1x2x3x3xf32>
  %5 = itc.quantize %4, %0, %1 : (tensor<1x2x3x3xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x3x3xui8>
  %6 = itc.dequantize %5, %0, %1 : (tensor<1x2x3x3xui8>, tensor<f32>, tensor<ui8>) -> tensor<1x2x3x3xf32>
  %7 = itc.constant dense<[[[[1.75]], [[-0.75]]], [[[1.25]], [[-1.5]]]]> : tensor<2x2x1x1xf32>
  %8 = itc.conv %x, %7 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %9 = itc.add %6, %8 : (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  func.return %9 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @producer_reads_the_residual(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @producer_reads_the_residual(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[1.0]], [[-2.0]]], [[[-1.0]], [[0.25]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  %3 = itc.constant dense<[[[[-1.0]], [[0.75]]], [[[-0.5]], [[1.75]]]]> : tensor<2x2x1x1xf32>
  %4 = itc.conv %2, %3 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.add %4, %2 : (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  func.return %5 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @elementwise_chain(
// CHECK: itc.fused
// CHECK-NEXT: itc.neg
// CHECK-NEXT: itc.exp
// CHECK-NEXT: itc.cast
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @elementwise_chain(%x: tensor<3x2xf32>) -> tensor<3x2xf64> {
  %0 = itc.neg %x : tensor<3x2xf32>
  %1 = itc.exp %0 : tensor<3x2xf32>
  %2 = itc.cast %1 : (tensor<3x2xf32>) -> tensor<3x2xf64>
  func.return %2 : tensor<3x2xf64>
}

// CHECK-LABEL: @batch_norm_that_cannot_fold(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.mul
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @batch_norm_that_cannot_fold(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[1.5]], [[1.5]]], [[[-1.0]], [[-0.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  %3 = itc.constant dense<[-0.5, -1.0]> : tensor<2xf32>
  %4 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %5 = itc.constant dense<[2.0, -1.0]> : tensor<2xf32>
  %6 = itc.constant dense<[-0.75, 0.5]> : tensor<2xf32>
  %7 = itc.batch_norm %2, %3, %4, %5, %6 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %7 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @reader_outside(
// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield
// CHECK-NOT: itc.fused
// CHECK: itc.exp
// CHECK: func.return
func.func @reader_outside(%x: tensor<1x2x3x3xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.constant dense<[[[[0.5]], [[1.0]]], [[[-1.5]], [[1.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  %3 = itc.exp %2 : tensor<1x2x3x3xf32>
  func.return %3, %2 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @path_back_through_another_op(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @path_back_through_another_op(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[-0.5, -1.5], [-0.25, 1.25]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.reduce "max" %1 axes [1] : (tensor<3x2xf32>) -> tensor<3x1xf32>
  %3 = itc.sub %1, %2 : (tensor<3x2xf32>, tensor<3x1xf32>) -> tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @result_grows(
// CHECK-NOT: itc.fused
// CHECK: func.return
func.func @result_grows(%x: tensor<3x2xf32>, %y: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = itc.constant dense<[[1.75, -0.75]]> : tensor<1x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<1x2xf32>) -> tensor<3x1xf32>
  %2 = itc.add %1, %y : (tensor<3x1xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  func.return %2 : tensor<3x4xf32>
}

// CHECK-LABEL: @small_side_input_stays_outside(
// CHECK: itc.exp
// CHECK: itc.fused
// CHECK-NEXT: itc.linear
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.yield
// CHECK: func.return
func.func @small_side_input_stays_outside(%x: tensor<3x2xf32>, %y: tensor<2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[2.0, 2.0], [-0.75, 1.25]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.exp %y : tensor<2xf32>
  %3 = itc.add %1, %2 : (tensor<3x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}
