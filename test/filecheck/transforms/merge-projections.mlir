// RUN: itc-opt %s --merge-projections | filecheck %s

// CHECK-LABEL: @query_key_value(
// CHECK: itc.linear
// CHECK-SAME: tensor<3x4xf32>
// CHECK-NOT: itc.linear
// CHECK: itc.slice {{.*}} start [0, 0]
// CHECK: itc.slice {{.*}} start [0, 2]
// CHECK: itc.slice {{.*}} start [0, 3]
// CHECK: func.return
func.func @query_key_value(%x: tensor<3x2xf32>) -> (tensor<3x2x1xf32>, tensor<3x1x1xf32>, tensor<3x1x1xf32>) {
  %0 = itc.constant dense<[[0.25, -0.75], [1.5, -0.75]]> : tensor<2x2xf32>
  %1 = itc.constant dense<[1.75, 1.5]> : tensor<2xf32>
  %2 = itc.linear %x, %0, %1 : (tensor<3x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  %3 = itc.reshape %2 : (tensor<3x2xf32>) -> tensor<3x2x1xf32>
  %4 = itc.constant dense<[[-0.25, -1.25]]> : tensor<1x2xf32>
  %5 = itc.linear %x, %4 : (tensor<3x2xf32>, tensor<1x2xf32>) -> tensor<3x1xf32>
  %6 = itc.reshape %5 : (tensor<3x1xf32>) -> tensor<3x1x1xf32>
  %7 = itc.constant dense<[[0.25, 1.0]]> : tensor<1x2xf32>
  %8 = itc.linear %x, %7 : (tensor<3x2xf32>, tensor<1x2xf32>) -> tensor<3x1xf32>
  %9 = itc.reshape %8 : (tensor<3x1xf32>) -> tensor<3x1x1xf32>
  func.return %3, %6, %9 : tensor<3x2x1xf32>, tensor<3x1x1xf32>, tensor<3x1x1xf32>
}

// CHECK-LABEL: @other_inputs(
// CHECK-NOT: itc.slice
// CHECK: func.return
func.func @other_inputs(%x: tensor<3x2xf32>, %y: tensor<3x2xf32>) -> (tensor<3x2x1xf32>, tensor<3x2x1xf32>) {
  %0 = itc.constant dense<[[-0.5, -0.5], [-0.75, -1.0]]> : tensor<2x2xf32>
  %1 = itc.constant dense<-0.5> : tensor<2xf32>
  %2 = itc.linear %x, %0, %1 : (tensor<3x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  %3 = itc.reshape %2 : (tensor<3x2xf32>) -> tensor<3x2x1xf32>
  %4 = itc.constant dense<[[-0.25, -1.0], [2.0, -2.0]]> : tensor<2x2xf32>
  %5 = itc.constant dense<[1.25, -1.75]> : tensor<2xf32>
  %6 = itc.linear %y, %4, %5 : (tensor<3x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  %7 = itc.reshape %6 : (tensor<3x2xf32>) -> tensor<3x2x1xf32>
  func.return %3, %7 : tensor<3x2x1xf32>, tensor<3x2x1xf32>
}

// CHECK-LABEL: @epilogue_would_be_lost(
// CHECK-NOT: itc.slice
// CHECK: func.return
func.func @epilogue_would_be_lost(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[[0.75, 0.25], [1.25, -2.0]]> : tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %2 = itc.silu %1 : tensor<3x2xf32>
  %3 = itc.constant dense<[[-2.0, -0.5], [-0.5, 1.0]]> : tensor<2x2xf32>
  %4 = itc.linear %x, %3 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  %5 = itc.mul %2, %4 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  func.return %5 : tensor<3x2xf32>
}
