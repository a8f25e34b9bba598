func.func @mlp(%x: tensor<?x4xf32>, %w: tensor<4x3xf32>) -> tensor<?x3xf32> {
  %0 = stablehlo.dot %x, %w : (tensor<?x4xf32>, tensor<4x3xf32>) -> tensor<?x3xf32>
  %1 = stablehlo.tanh %0 : tensor<?x3xf32>
  %2 = stablehlo.multiply %0, %1 : tensor<?x3xf32>
  return %2 : tensor<?x3xf32>
}

// -----

func.func @windows(%x: tensor<6x4xf32>, %i: tensor<i32>, %j: tensor<i32>) -> tensor<6x4xf32> {
  %0 = stablehlo.dynamic_slice %x, %i, %j, sizes = [2, 2] : (tensor<6x4xf32>, tensor<i32>, tensor<i32>) -> tensor<2x2xf32>
  %1 = stablehlo.dynamic_update_slice %x, %0, %j, %i : (tensor<6x4xf32>, tensor<2x2xf32>, tensor<i32>, tensor<i32>) -> tensor<6x4xf32>
  return %1 : tensor<6x4xf32>
}

// -----

func.func @dilating(%x: tensor<3x2xf32>, %fill: tensor<f32>) -> tensor<7x5xf32> {
  %0 = stablehlo.pad %x, %fill, low = [1, 0], high = [1, 1], interior = [1, 2] : (tensor<3x2xf32>, tensor<f32>) -> tensor<7x5xf32>
  %1 = stablehlo.iota dim = 0 : tensor<7x5xf32>
  %2 = stablehlo.maximum %0, %1 : tensor<7x5xf32>
  return %2 : tensor<7x5xf32>
}
