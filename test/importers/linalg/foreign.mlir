// The low four bits, with their sign: [7, 8, 15, 16] gives [7, -8, -1, 0].
func.func @low_bits(%x: tensor<4xi8>) -> tensor<4xi8> {
  %e = tensor.empty() : tensor<4xi8>
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<4xi8>) outs(%e : tensor<4xi8>) {
  ^bb0(%a: i8, %o: i8):
    %low = arith.trunci %a : i8 to i4
    %wide = arith.extsi %low : i4 to i8
    linalg.yield %wide : i8
  } -> tensor<4xi8>
  return %r : tensor<4xi8>
}

// Overlap and add: frames of ones, added to zeros, give [1, 1, 2, 2, 2, 2, 1, 1].
func.func @overlap_add(%frames: tensor<3x4xf32>, %sum: tensor<8xf32>) -> tensor<8xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i * 2 + j)>], iterator_types = ["reduction", "reduction"]}
      ins(%frames : tensor<3x4xf32>) outs(%sum : tensor<8xf32>) {
  ^bb0(%x: f32, %o: f32):
    %s = arith.addf %o, %x : f32
    linalg.yield %s : f32
  } -> tensor<8xf32>
  return %r : tensor<8xf32>
}

// A size that a cast has hidden: the result is [5].
func.func @hidden_size(%x: tensor<5xf32>) -> tensor<1xi64> {
  %zero = arith.constant 0 : index
  %c = tensor.cast %x : tensor<5xf32> to tensor<?xf32>
  %d = tensor.dim %c, %zero : tensor<?xf32>
  %i = arith.index_cast %d : index to i64
  %r = tensor.from_elements %i : tensor<1xi64>
  return %r : tensor<1xi64>
}

// Sizes with no names: the sum of two arrays of one shape, and an InputError for two shapes.
func.func @unnamed_sizes(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %r = linalg.add ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%a : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %r : tensor<?x?xf32>
}

func.func @scalars(%x: tensor<?xf32>, %factor: f32, %place: index) -> f32 {
  %element = tensor.extract %x[%place] : tensor<?xf32>
  %y = arith.mulf %element, %factor : f32
  return %y : f32
}

func.func @computed_pad(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %length = tensor.dim %x, %zero : tensor<?xf32>
  %after = affine.apply affine_map<(n) -> (n floordiv 2)>(%length)
  %y = tensor.pad %x low[%length] high[%after] {
  ^bb0(%i: index):
    %nine = arith.constant 9.0 : f32
    tensor.yield %nine : f32
  } : tensor<?xf32> to tensor<?xf32>
  return %y : tensor<?xf32>
}

func.func @pad_from_data(%x: tensor<3xf32>, %before: index) -> tensor<6xf32> {
  %zero = arith.constant 0.0 : f32
  %three = arith.constant 3 : index
  %after = arith.subi %three, %before : index
  %y = tensor.pad %x low[%before] high[%after] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<3xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

ml_program.global private @gains(dense<[1.0, 2.0, 3.0]> : tensor<3xf32>) : tensor<3xf32>
func.func @globals(%x: tensor<3xf32>) -> tensor<3xf32> {
  %gains = ml_program.global_load_const @gains : tensor<3xf32>
  %y = arith.mulf %x, %gains : tensor<3xf32>
  return %y : tensor<3xf32>
}

!matrix = tensor<?x3xf32>
#all = affine_map<(i, j) -> (i, j)>
func.func @elementwise(%x: !matrix, %row: tensor<3xf32>) -> !matrix {
  %one = arith.constant 1.0 : f32
  %ones = linalg.fill ins(%one : f32) outs(%x : !matrix) -> !matrix
  %0 = linalg.elementwise kind=#linalg.elementwise_kind<mul> indexing_maps = [#all, affine_map<(i, j) -> (j)>, #all]
    ins(%x, %row : !matrix, tensor<3xf32>) outs(%x : !matrix) -> !matrix
  %1 = arith.addf %x, %ones : !matrix
  %2 = linalg.elementwise kind=#linalg.elementwise_kind<reciprocal> ins(%1 : !matrix) outs(%x : !matrix) -> !matrix
  %3 = arith.addf %0, %2 : !matrix
  return %3 : !matrix
}

func.func @unsigned_product(%a: tensor<1x2xi8>, %b: tensor<2x1xi8>) -> tensor<1x1xi32> {
  %zero = arith.constant dense<0> : tensor<1x1xi32>
  %y = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<1x2xi8>, tensor<2x1xi8>)
    outs(%zero : tensor<1x1xi32>) -> tensor<1x1xi32>
  return %y : tensor<1x1xi32>
}

func.func @nibbles(%x: tensor<3xi4>) -> tensor<3xi4> {
  %factors = arith.constant dense<[2, -2, 2]> : tensor<3xi4>
  %y = linalg.mul ins(%x, %factors : tensor<3xi4>, tensor<3xi4>) outs(%x : tensor<3xi4>) -> tensor<3xi4>
  return %y : tensor<3xi4>
}

func.func @checked(%x: tensor<3xf32>, %place: index, %divisor: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %holds = arith.cmpi sge, %divisor, %zero : i32
  cf.assert %holds, "the divisor is negative"
  %element = tensor.extract %x[%place] : tensor<3xf32>
  %whole = arith.fptosi %element : f32 to i32
  %y = arith.divsi %whole, %divisor : i32
  return %y : i32
}

func.func @reversed(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (2 - i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<3xf32>) outs(%x : tensor<3xf32>) {
  ^bb0(%element: f32, %old: f32):
    linalg.yield %element : f32
  } -> tensor<3xf32>
  return %y : tensor<3xf32>
}

func.func @halves(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %two = arith.constant 2 : index
  %nothing = arith.constant 0.0 : f32
  %length = tensor.dim %x, %zero : tensor<?xf32>
  %rows = arith.divui %length, %two : index
  %pairs = tensor.expand_shape %x [[0, 1]] output_shape [%rows, 2] : tensor<?xf32> into tensor<?x2xf32>
  %start = tensor.splat %nothing[%rows] : tensor<?xf32>
  %y = linalg.reduce { arith.addf } ins(%pairs : tensor<?x2xf32>) outs(%start : tensor<?xf32>) dimensions = [1]
  return %y : tensor<?xf32>
}

func.func @exponent(%x: f32) -> f32 {
  %exact = math.log2 %x : f32
  %y = math.floor %exact : f32
  return %y : f32
}

func.func @hashed_size(%x: tensor<?xf32>) -> i32 {
  %zero = arith.constant 0 : index
  %factor = arith.constant 1000003 : i32
  %length = tensor.dim %x, %zero : tensor<?xf32>
  %narrow = arith.index_cast %length : index to i32
  %y = arith.muli %narrow, %factor : i32
  return %y : i32
}

func.func @first_four_or_all(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %four = arith.constant 4 : index
  %length = tensor.dim %x, %zero : tensor<?xf32>
  %is_long = arith.cmpi sge, %length, %four : index
  %y = scf.if %is_long -> tensor<?xf32> {
    %head = tensor.extract_slice %x[0] [%four] [1] : tensor<?xf32> to tensor<?xf32>
    scf.yield %head : tensor<?xf32>
  } else {
    scf.yield %x : tensor<?xf32>
  }
  return %y : tensor<?xf32>
}

func.func @counting(%count: i32) -> i8 {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %sum = scf.for %i = %zero to %count step %one iter_args(%so_far = %zero) -> i32 : i32 {
    %next = arith.addi %so_far, %i : i32
    scf.yield %next : i32
  }
  %y = arith.trunci %sum overflow<nsw> : i32 to i8
  return %y : i8
}
