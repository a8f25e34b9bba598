// RUN: itc-opt %s --raise-linalg | filecheck %s

// CHECK-LABEL: @matmul(
// CHECK-NEXT: itc.matmul %a, %b
// CHECK-NEXT: func.return
func.func @matmul(%a: tensor<2x3xf32>, %b: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<2x4xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<2x4xf32>) -> tensor<2x4xf32>
  %y = linalg.matmul ins(%a, %b : tensor<2x3xf32>, tensor<3x4xf32>) outs(%init : tensor<2x4xf32>) -> tensor<2x4xf32>
  func.return %y : tensor<2x4xf32>
}

// CHECK-LABEL: @generic_contraction_adds_to_its_output(
// CHECK: itc.matmul
// CHECK: itc.add
// CHECK-NOT: linalg.
func.func @generic_contraction_adds_to_its_output(%a: tensor<3x5x2xf32>, %b: tensor<4x3x5xf32>, %c: tensor<4x2x5xf32>) -> tensor<4x2x5xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(j, i, n, k) -> (k, n, i)>, affine_map<(j, i, n, k) -> (j, k, n)>, affine_map<(j, i, n, k) -> (j, i, n)>], iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
      ins(%a, %b : tensor<3x5x2xf32>, tensor<4x3x5xf32>) outs(%c : tensor<4x2x5xf32>) {
  ^bb0(%a_: f32, %b_: f32, %total: f32):
    %0 = arith.mulf %a_, %b_ : f32
    %1 = arith.addf %total, %0 : f32
    linalg.yield %1 : f32
  } -> tensor<4x2x5xf32>
  func.return %y : tensor<4x2x5xf32>
}

// CHECK-LABEL: @generic_convolution(
// CHECK-NEXT: itc.conv %a, %b stride [2, 1] dilation [1, 2]
// CHECK-NEXT: func.return
func.func @generic_convolution(%a: tensor<1x2x7x7xf32>, %b: tensor<3x2x2x3xf32>) -> tensor<1x3x3x3xf32> {
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<1x3x3x3xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<1x3x3x3xf32>) -> tensor<1x3x3x3xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(n, f, h, w, c, i, j) -> (n, c, h * 2 + i, w + j * 2)>, affine_map<(n, f, h, w, c, i, j) -> (f, c, i, j)>, affine_map<(n, f, h, w, c, i, j) -> (n, f, h, w)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]}
      ins(%a, %b : tensor<1x2x7x7xf32>, tensor<3x2x2x3xf32>) outs(%init : tensor<1x3x3x3xf32>) {
  ^bb0(%a_: f32, %b_: f32, %total: f32):
    %0 = arith.mulf %a_, %b_ : f32
    %1 = arith.addf %total, %0 : f32
    linalg.yield %1 : f32
  } -> tensor<1x3x3x3xf32>
  func.return %y : tensor<1x3x3x3xf32>
}

// CHECK-LABEL: @channels_last_layers_share_their_transposes(
// CHECK: itc.conv {{.*}} padding [1, 1, 1, 1]
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.max_pool
// CHECK-NEXT: itc.transpose
// CHECK-NEXT: func.return
func.func @channels_last_layers_share_their_transposes(%x: tensor<1x4x4x2xf32>, %w: tensor<3x3x2x3xf32>) -> tensor<1x2x2x3xf32> {
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<1x4x4x3xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %c: index):
    tensor.yield %init_value : f32
  } : tensor<1x4x4x2xf32> to tensor<1x6x6x2xf32>
  %sums = linalg.conv_2d_nhwc_hwcf ins(%padded, %w : tensor<1x6x6x2xf32>, tensor<3x3x2x3xf32>) outs(%init : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
  %active = linalg.max ins(%sums, %init : tensor<1x4x4x3xf32>, tensor<1x4x4x3xf32>) outs(%init_empty : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
  %window = tensor.empty() : tensor<2x2xf32>
  %low_value = arith.constant 0xFF800000 : f32
  %low_empty = tensor.empty() : tensor<1x2x2x3xf32>
  %low = linalg.fill ins(%low_value : f32) outs(%low_empty : tensor<1x2x2x3xf32>) -> tensor<1x2x2x3xf32>
  %y = linalg.pooling_nhwc_max {strides = dense<2> : vector<2xi64>} ins(%active, %window : tensor<1x4x4x3xf32>, tensor<2x2xf32>) outs(%low : tensor<1x2x2x3xf32>) -> tensor<1x2x2x3xf32>
  func.return %y : tensor<1x2x2x3xf32>
}

// CHECK-LABEL: @softmax(
// CHECK-NEXT: itc.softmax %x axis 1
func.func @softmax(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<2x5xf32>) outs(%x : tensor<2x5xf32>) -> tensor<2x5xf32>
  func.return %y : tensor<2x5xf32>
}

// CHECK-LABEL: @decomposed_softmax(
// CHECK-NEXT: itc.softmax %x axis 1
// CHECK-NEXT: func.return
func.func @decomposed_softmax(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %low_value = arith.constant 0xFF800000 : f32
  %low_empty = tensor.empty() : tensor<2xf32>
  %low = linalg.fill ins(%low_value : f32) outs(%low_empty : tensor<2xf32>) -> tensor<2xf32>
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<2xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<2xf32>) -> tensor<2xf32>
  %peak = linalg.reduce { arith.maximumf } ins(%x : tensor<2x5xf32>) outs(%low : tensor<2xf32>) dimensions = [1]
  %powers = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %peak : tensor<2x5xf32>, tensor<2xf32>) outs(%x : tensor<2x5xf32>) {
  ^bb0(%x_: f32, %peak_: f32, %total: f32):
    %0 = arith.subf %x_, %peak_ : f32
    %1 = math.exp %0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x5xf32>
  %sums = linalg.reduce { arith.addf } ins(%powers : tensor<2x5xf32>) outs(%init : tensor<2xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%sums : tensor<2xf32>) outs(%x : tensor<2x5xf32>) dimensions = [1]
  %y = linalg.map { arith.divf } ins(%powers, %spread : tensor<2x5xf32>, tensor<2x5xf32>) outs(%x : tensor<2x5xf32>)
  func.return %y : tensor<2x5xf32>
}

// CHECK-LABEL: @softmax_whose_maximum_skips_nan(
// CHECK-NEXT: itc.softmax %x axis 1
// CHECK-NEXT: func.return
func.func @softmax_whose_maximum_skips_nan(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %low_value = arith.constant 0xFFC00000 : f32
  %low_empty = tensor.empty() : tensor<2xf32>
  %low = linalg.fill ins(%low_value : f32) outs(%low_empty : tensor<2xf32>) -> tensor<2xf32>
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<2xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<2xf32>) -> tensor<2xf32>
  %peak = linalg.reduce { arith.maxnumf } ins(%x : tensor<2x5xf32>) outs(%low : tensor<2xf32>) dimensions = [1]
  %powers = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %peak : tensor<2x5xf32>, tensor<2xf32>) outs(%x : tensor<2x5xf32>) {
  ^bb0(%x_: f32, %peak_: f32, %total: f32):
    %0 = arith.subf %x_, %peak_ : f32
    %1 = math.exp %0 : f32
    linalg.yield %1 : f32
  } -> tensor<2x5xf32>
  %sums = linalg.reduce { arith.addf } ins(%powers : tensor<2x5xf32>) outs(%init : tensor<2xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%sums : tensor<2xf32>) outs(%x : tensor<2x5xf32>) dimensions = [1]
  %y = linalg.map { arith.divf } ins(%powers, %spread : tensor<2x5xf32>, tensor<2x5xf32>) outs(%x : tensor<2x5xf32>)
  func.return %y : tensor<2x5xf32>
}

// CHECK-LABEL: @affine_apply(
// CHECK-NOT: linalg.
// CHECK: func.return
func.func @affine_apply(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<2x5xf32>) outs(%x : tensor<2x5xf32>) {
  ^bb0(%x_: f32, %total: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %0 = affine.apply affine_map<(a)[b] -> ((a * 3 - b) floordiv 2 + (b - 3) mod 4 + b ceildiv 3)>(%i)[%j]
    %1 = arith.index_cast %0 : index to i32
    %2 = arith.sitofp %1 : i32 to f32
    %3 = arith.addf %x_, %2 : f32
    linalg.yield %3 : f32
  } -> tensor<2x5xf32>
  func.return %y : tensor<2x5xf32>
}

// CHECK-LABEL: @slices_become_a_concatenation(
// CHECK-NEXT: itc.concat %x, %z axis 1
// CHECK-NEXT: func.return
func.func @slices_become_a_concatenation(%x: tensor<2x5xf32>, %z: tensor<2x1xf32>) -> tensor<2x6xf32> {
  %0 = tensor.empty() : tensor<2x6xf32>
  %1 = tensor.insert_slice %x into %0[0, 0] [2, 5] [1, 1] : tensor<2x5xf32> into tensor<2x6xf32>
  %y = tensor.insert_slice %z into %1[0, 5] [2, 1] [1, 1] : tensor<2x1xf32> into tensor<2x6xf32>
  func.return %y : tensor<2x6xf32>
}

// CHECK-LABEL: @pairwise_distances_would_be_stored(
// CHECK: linalg.generic
func.func @pairwise_distances_would_be_stored(%a: tensor<2x3xf32>, %b: tensor<4x3xf32>) -> tensor<2x4xf32> {
  %init_value = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<2x4xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<2x4xf32>) -> tensor<2x4xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a, %b : tensor<2x3xf32>, tensor<4x3xf32>) outs(%init : tensor<2x4xf32>) {
  ^bb0(%a_: f32, %b_: f32, %total: f32):
    %0 = arith.subf %a_, %b_ : f32
    %1 = arith.mulf %0, %0 : f32
    %2 = arith.addf %total, %1 : f32
    linalg.yield %2 : f32
  } -> tensor<2x4xf32>
  func.return %y : tensor<2x4xf32>
}

// CHECK-LABEL: @a_recurrence_is_no_reduction(
// CHECK: linalg.generic
func.func @a_recurrence_is_no_reduction(%x: tensor<2x5xf32>) -> tensor<2xf32> {
  %init_value = arith.constant 1.0 : f32
  %init_empty = tensor.empty() : tensor<2xf32>
  %init = linalg.fill ins(%init_value : f32) outs(%init_empty : tensor<2xf32>) -> tensor<2xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, k) -> (i, k)>, affine_map<(i, k) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<2x5xf32>) outs(%init : tensor<2xf32>) {
  ^bb0(%x_: f32, %total: f32):
    %0 = arith.mulf %total, %x_ : f32
    %1 = arith.addf %total, %0 : f32
    linalg.yield %1 : f32
  } -> tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @a_diagonal_stays(
// CHECK: linalg.generic
func.func @a_diagonal_stays(%x: tensor<2x2xf32>, %z: tensor<2xf32>) -> tensor<2xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i, i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<2x2xf32>) outs(%z : tensor<2xf32>) {
  ^bb0(%x_: f32, %total: f32):
    linalg.yield %x_ : f32
  } -> tensor<2xf32>
  func.return %y : tensor<2xf32>
}
