// RUN: itc-opt %s | itc-opt | filecheck %s

// CHECK: kernel.launch @mixed tasks 2 multiply_adds 64 integer(%x, %y)
func.func @main(%x: memref<16xf32>) -> memref<16xi32> {
  %y = memref.alloc() : memref<16xi32>
  kernel.launch @mixed tasks 2 multiply_adds 64 integer(%x, %y) : (memref<16xf32>, memref<16xi32>)
  func.return %y : memref<16xi32>
}

func.func private @mixed(%task: index, %x: memref<16xf32>, %y: memref<16xi32>) {
  %zero = arith.constant 0 : index
  %two = arith.constant 2 : index
  %lanes = arith.constant dense<[0, 1, 2, 3]> : vector<4xi64>
  %scratch = memref.alloca() : memref<32xf32>
  // CHECK: kernel.prefetch %x[%task] level 1
  kernel.prefetch %x[%task] level 1 : memref<16xf32>
  // CHECK: kernel.gather %x[%lanes]
  %first = kernel.gather %x[%lanes] : (memref<16xf32>, vector<4xi64>) -> vector<4xf32>
  %sum = scf.for %i = %zero to %two step %two iter_args(%acc = %first) -> (vector<4xf32>) {
    %row = vector.load %x[%i] : memref<16xf32>, vector<4xf32>
    %next = vector.fma %row, %row, %acc : vector<4xf32>
    scf.yield %next : vector<4xf32>
  }
  %lane = vector.extract %sum[1] : f32 from vector<4xf32>
  %root = math.tanh %lane : f32
  %half = arith.truncf %root : f32 to f16
  %wide = arith.extf %half : f16 to f32
  %fits = arith.cmpf ole, %wide, %lane : f32
  cf.assert %fits, "the sum is negative"
  scf.if %fits {
    memref.store %wide, %scratch[%task] : memref<32xf32>
  }
  %all = vector.broadcast %wide : f32 to vector<4xf32>
  %mixed = vector.shuffle %all, %sum [0, 5, 2, 7] : vector<4xf32>, vector<4xf32>
  // CHECK: kernel.round %mixed
  %whole = kernel.round %mixed : (vector<4xf32>) -> vector<4xi32>
  // CHECK: kernel.saturate %whole
  %narrow = kernel.saturate %whole : (vector<4xi32>) -> vector<4xi8>
  // CHECK: kernel.pin %whole
  %pinned = kernel.pin %whole : (vector<4xi32>) -> vector<4xi32>
  %bytes = vector.bitcast %whole : vector<4xi32> to vector<16xi8>
  // CHECK: kernel.lanewise "arith.extsi" %bytes
  %words = kernel.lanewise "arith.extsi" %bytes : (vector<16xi8>) -> vector<16xi32>
  vector.store %words, %y[%zero] : memref<16xi32>, vector<16xi32>
  // CHECK: kernel.dot "u8" %whole, %whole, %whole
  %dot = kernel.dot "u8" %whole, %whole, %whole : (vector<4xi32>, vector<4xi32>, vector<4xi32>) -> vector<4xi32>
  // CHECK: kernel.scatter %dot, %y[%lanes]
  kernel.scatter %dot, %y[%lanes] : vector<4xi32>, memref<16xi32>, vector<4xi64>
  func.return
}
