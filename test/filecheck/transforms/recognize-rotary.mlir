// RUN: itc-opt %s --recognize-patterns | filecheck %s

// CHECK-LABEL: @rotary(
// CHECK-NEXT: itc.rotary %x, %cos, %sin
// CHECK-NEXT: func.return
func.func @rotary(%x: tensor<3x4xf32>, %cos: tensor<3x4xf32>, %sin: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = itc.mul %x, %cos : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  %1 = itc.slice %x start [0, 2] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %2 = itc.neg %1 : tensor<3x2xf32>
  %3 = itc.slice %x start [0, 0] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %4 = itc.concat %2, %3 axis 1 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x4xf32>
  %5 = itc.mul %4, %sin : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  %6 = itc.add %0, %5 : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  func.return %6 : tensor<3x4xf32>
}

// CHECK-LABEL: @part_of_the_features(
// CHECK-NEXT: itc.slice
// CHECK-NEXT: itc.rotary
// CHECK-NEXT: func.return
func.func @part_of_the_features(%x: tensor<3x6xf32>, %cos: tensor<4xf32>, %sin: tensor<4xf32>) -> tensor<3x4xf32> {
  %0 = itc.slice %x start [0, 1] : (tensor<3x6xf32>) -> tensor<3x4xf32>
  %1 = itc.mul %0, %cos : (tensor<3x4xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %2 = itc.slice %0 start [0, 2] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %3 = itc.neg %2 : tensor<3x2xf32>
  %4 = itc.slice %0 start [0, 0] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %5 = itc.concat %3, %4 axis 1 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x4xf32>
  %6 = itc.mul %5, %sin : (tensor<3x4xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %7 = itc.add %1, %6 : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  func.return %7 : tensor<3x4xf32>
}

// CHECK-LABEL: @halves_in_order(
// CHECK-NOT: itc.rotary
// CHECK: func.return
func.func @halves_in_order(%x: tensor<3x4xf32>, %cos: tensor<4xf32>, %sin: tensor<4xf32>) -> tensor<3x4xf32> {
  %0 = itc.mul %x, %cos : (tensor<3x4xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %1 = itc.slice %x start [0, 0] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %2 = itc.neg %1 : tensor<3x2xf32>
  %3 = itc.slice %x start [0, 2] : (tensor<3x4xf32>) -> tensor<3x2xf32>
  %4 = itc.concat %2, %3 axis 1 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x4xf32>
  %5 = itc.mul %4, %sin : (tensor<3x4xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %6 = itc.add %0, %5 : (tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  func.return %6 : tensor<3x4xf32>
}
