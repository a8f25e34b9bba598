// RUN: itc-opt %s --legalize-linalg | filecheck %s

// CHECK-LABEL: @tied_sizes
// CHECK-SAME: tensor<?x?xf32, #itc.dims<[a_0, a_1]>>
// CHECK-SAME: tensor<?x4xf32, #itc.dims<[a_1, 4]>>
// CHECK-SAME: -> tensor<?x4xf32, #itc.dims<[a_0, 4]>>
func.func @tied_sizes(%a: tensor<?x?xf32>, %b: tensor<?x4xf32>, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x4xf32>) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

// CHECK-LABEL: @odd_width
// CHECK-NOT: i4
// CHECK: arith.shli
// CHECK: arith.shrsi
func.func @odd_width(%x: tensor<4xi8>) -> tensor<4xi8> {
  %low = arith.trunci %x : tensor<4xi8> to tensor<4xi4>
  %y = arith.extsi %low : tensor<4xi4> to tensor<4xi8>
  return %y : tensor<4xi8>
}

// CHECK-LABEL: @diagonal
// CHECK: scf.for
// CHECK: tensor.insert
func.func @diagonal(%x: tensor<3xf32>, %matrix: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i, i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<3xf32>) outs(%matrix : tensor<3x3xf32>) {
  ^bb0(%new: f32, %old: f32):
    linalg.yield %new : f32
  } -> tensor<3x3xf32>
  return %y : tensor<3x3xf32>
}

// CHECK-LABEL: @plain
// CHECK-NEXT: linalg.exp
// CHECK-NEXT: return
func.func @plain(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = linalg.exp ins(%x : tensor<3xf32>) outs(%x : tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
