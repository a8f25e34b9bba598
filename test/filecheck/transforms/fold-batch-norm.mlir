// RUN: itc-opt %s --fold-batch-norm | filecheck %s

// CHECK-LABEL: @conv_gains_a_bias(
// CHECK: itc.conv %x, %{{[0-9]+}}, %
// CHECK-NEXT: func.return
func.func @conv_gains_a_bias(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[-1.0]], [[-1.25]]], [[[1.75]], [[2.0]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[0.5, -0.75]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[-0.75, -1.75]> : tensor<2xf32>
  %5 = itc.constant dense<[-1.5, -1.25]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %6 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @conv_with_a_bias(
// CHECK: itc.conv
// CHECK-SAME: groups 2
// CHECK-NEXT: func.return
func.func @conv_with_a_bias(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<1.75> : tensor<2x1x1x1xf32>
  %1 = itc.constant dense<[-1.75, 0.75]> : tensor<2xf32>
  %2 = itc.conv %x, %0, %1 groups 2 : (tensor<1x2x3x3xf32>, tensor<2x1x1x1xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %3 = itc.constant dense<[-0.25, -0.75]> : tensor<2xf32>
  %4 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %5 = itc.constant dense<[-2.0, -0.5]> : tensor<2xf32>
  %6 = itc.constant dense<[2.0, -0.5]> : tensor<2xf32>
  %7 = itc.batch_norm %2, %3, %4, %5, %6 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %7 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @linear(
// CHECK: itc.linear
// CHECK-NEXT: func.return
func.func @linear(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[-0.25, -1.75], [-0.25, 0.75]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.constant dense<[-1.5, 2.0]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[0.75, -1.25]> : tensor<2xf32>
  %5 = itc.constant dense<[-1.5, 0.5]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<3x2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  func.return %6 : tensor<3x2xf32>
}

// CHECK-LABEL: @shared_weight_is_copied(
// CHECK: itc.constant dense<[{{.*}}[1.0]], {{.}}[2.0]]]]>
// CHECK: itc.conv
// CHECK-NOT: itc.batch_norm
// CHECK: itc.conv
// CHECK: func.return
func.func @shared_weight_is_copied(%x: tensor<1x2x3x3xf32>) -> (tensor<1x1x3x3xf32>, tensor<1x1x3x3xf32>) {
  %0 = itc.constant dense<[[[[1.0]], [[2.0]]]]> : tensor<1x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<1x2x1x1xf32>) -> tensor<1x1x3x3xf32>
  %2 = itc.constant dense<1.0> : tensor<1xf32>
  %3 = itc.constant dense<0.5> : tensor<1xf32>
  %4 = itc.constant dense<-0.75> : tensor<1xf32>
  %5 = itc.constant dense<1.0> : tensor<1xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x1x3x3xf32>, tensor<1xf32>, tensor<1xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x1x3x3xf32>
  %7 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<1x2x1x1xf32>) -> tensor<1x1x3x3xf32>
  func.return %6, %7 : tensor<1x1x3x3xf32>, tensor<1x1x3x3xf32>
}

// CHECK-LABEL: @second_reader(
// CHECK: itc.batch_norm
// CHECK: func.return
func.func @second_reader(%x: tensor<1x2x3x3xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.constant dense<[[[[1.0]], [[1.75]]], [[[-0.75]], [[-1.25]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[1.5, -1.25]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[-0.75, 0.25]> : tensor<2xf32>
  %5 = itc.constant dense<[-1.75, 1.75]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %6, %1 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @statistics_along_another_axis(
// CHECK: itc.batch_norm
// CHECK: func.return
func.func @statistics_along_another_axis(%x: tensor<1x2x2xf32>) -> tensor<1x2x2xf32> {
  %0 = itc.constant dense<[[1.75, 0.75], [0.75, 1.75]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<1x2x2xf32>, tensor<2x2xf32>) -> tensor<1x2x2xf32>
  %2 = itc.constant dense<[-2.0, -1.75]> : tensor<2xf32>
  %3 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %4 = itc.constant dense<[-1.25, 1.75]> : tensor<2xf32>
  %5 = itc.constant dense<[1.75, -1.75]> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 1.0e-05 : (tensor<1x2x2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x2xf32>
  func.return %6 : tensor<1x2x2xf32>
}

// CHECK-LABEL: @weight_is_an_input(
// CHECK: itc.batch_norm
// CHECK: func.return
func.func @weight_is_an_input(%x: tensor<1x2x3x3xf32>, %k: tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.conv %x, %k : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %1 = itc.constant dense<[-1.25, -1.75]> : tensor<2xf32>
  %2 = itc.constant dense<[0.5, 1.5]> : tensor<2xf32>
  %3 = itc.constant dense<[-1.0, 0.25]> : tensor<2xf32>
  %4 = itc.constant dense<[1.5, 1.75]> : tensor<2xf32>
  %5 = itc.batch_norm %0, %1, %2, %3, %4 epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %5 : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @infinite_scale(
// CHECK: itc.batch_norm
// CHECK: func.return
func.func @infinite_scale(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.constant dense<[[[[0.75]], [[-1.0]]], [[[1.25]], [[0.75]]]]> : tensor<2x2x1x1xf32>
  %1 = itc.conv %x, %0 : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<[-0.75, 1.5]> : tensor<2xf32>
  %3 = itc.constant dense<[0.0, 1.0]> : tensor<2xf32>
  %4 = itc.constant dense<[-2.0, -0.75]> : tensor<2xf32>
  %5 = itc.constant dense<1.5> : tensor<2xf32>
  %6 = itc.batch_norm %1, %2, %3, %4, %5 epsilon 0.0 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  func.return %6 : tensor<1x2x3x3xf32>
}
