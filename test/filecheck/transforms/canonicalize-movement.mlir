// RUN: itc-opt %s --canonicalize | filecheck %s

// CHECK-LABEL: @round_trips(
// CHECK-NEXT: func.return %x
func.func @round_trips(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = itc.reshape %x : (tensor<2x3xf32>) -> tensor<6xf32>
  %1 = itc.reshape %0 : (tensor<6xf32>) -> tensor<2x3xf32>
  %2 = itc.transpose %1 [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %3 = itc.transpose %2 [1, 0] : (tensor<3x2xf32>) -> tensor<2x3xf32>
  func.return %3 : tensor<2x3xf32>
}

// CHECK-LABEL: @transposes(
// CHECK-NEXT: itc.transpose %x [1, 2, 0]
// CHECK-NEXT: func.return
func.func @transposes(%x: tensor<2x3x4xf32>) -> tensor<3x4x2xf32> {
  %0 = itc.transpose %x [1, 0, 2] : (tensor<2x3x4xf32>) -> tensor<3x2x4xf32>
  %1 = itc.transpose %0 [0, 2, 1] : (tensor<3x2x4xf32>) -> tensor<3x4x2xf32>
  func.return %1 : tensor<3x4x2xf32>
}

// CHECK-LABEL: @unit_axis_moves(
// CHECK-NEXT: itc.reshape
// CHECK-NEXT: func.return
func.func @unit_axis_moves(%x: tensor<2x1x4xf32>) -> tensor<1x2x4xf32> {
  %0 = itc.transpose %x [1, 0, 2] : (tensor<2x1x4xf32>) -> tensor<1x2x4xf32>
  func.return %0 : tensor<1x2x4xf32>
}

// CHECK-LABEL: @square_transpose_stays(
// CHECK-NEXT: itc.transpose
// CHECK: func.return
func.func @square_transpose_stays(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = itc.transpose %x [1, 0] : (tensor<2x2xf32>) -> tensor<2x2xf32>
  func.return %0 : tensor<2x2xf32>
}

// CHECK-LABEL: @slices(
// CHECK-NEXT: itc.slice %x start [5] step [6]
// CHECK-NEXT: func.return
func.func @slices(%x: tensor<20xf32>) -> tensor<3xf32> {
  %0 = itc.slice %x start [1] step [2] : (tensor<20xf32>) -> tensor<9xf32>
  %1 = itc.slice %0 start [2] step [3] : (tensor<9xf32>) -> tensor<3xf32>
  func.return %1 : tensor<3xf32>
}

// CHECK-LABEL: @empty_part(
// CHECK-NEXT: func.return %x
func.func @empty_part(%x: tensor<2xf32>, %y: tensor<0xf32>) -> tensor<2xf32> {
  %0 = itc.concat %y, %x axis 0 : (tensor<0xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %0 : tensor<2xf32>
}

// CHECK-LABEL: @even_indices(
// CHECK-NEXT: itc.slice %x start [1, 0] step [2, 1]
// CHECK-NEXT: itc.reshape
// CHECK: func.return
func.func @even_indices(%x: tensor<6x2xf32>) -> tensor<1x3x2xf32> {
  %0 = itc.constant dense<[[1, 3, 5]]> : tensor<1x3xi64>
  %1 = itc.gather %x, %0 axis 0 : (tensor<6x2xf32>, tensor<1x3xi64>) -> tensor<1x3x2xf32>
  func.return %1 : tensor<1x3x2xf32>
}

// CHECK-LABEL: @falling_indices(
// CHECK: itc.gather
// CHECK: func.return
func.func @falling_indices(%x: tensor<6x2xf32>) -> tensor<3x2xf32> {
  %0 = itc.constant dense<[2, 1, 0]> : tensor<3xi64>
  %1 = itc.gather %x, %0 axis 0 : (tensor<6x2xf32>, tensor<3xi64>) -> tensor<3x2xf32>
  func.return %1 : tensor<3x2xf32>
}
