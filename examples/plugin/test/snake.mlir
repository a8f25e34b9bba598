// RUN: itc-opt %s --recognize-snake --fuse-epilogues | itc-opt | filecheck %s
// RUN: itc-opt %s --recognize-snake --convert-itc-to-linalg | filecheck %s --check-prefix=LINALG

// CHECK:      itc.fused
// CHECK-NEXT:   itc.linear
// CHECK-NEXT:   snake.activation
// CHECK-NEXT:   itc.yield

// LINALG-NOT: snake.activation
// LINALG:     math.sin

func.func @main(%x: tensor<2x4xf32>, %w: tensor<4x4xf32>) -> tensor<2x4xf32> {
  %y = itc.linear %x, %w : (tensor<2x4xf32>, tensor<4x4xf32>) -> tensor<2x4xf32>
  %sine = itc.sin %y : tensor<2x4xf32>
  %square = itc.mul %sine, %sine : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %z = itc.add %y, %square : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  func.return %z : tensor<2x4xf32>
}
