// RUN: itc-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{a kernel cannot use memref.alloc}}
  %m = memref.alloc() : memref<8xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{a vector has one axis}}
  %v = arith.constant dense<1.0> : vector<2x4xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{up to 1024 lanes}}
  %v = vector.load %x[%task] : memref<8xf32>, vector<100000xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{i128 is not allowed}}
  %n = arith.constant 1 : i128
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{a kernel's buffer is flat}}
  %m = memref.alloca() : memref<2x4xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  // expected-error @below {{static, plain shape}}
  %m = memref.alloca() : memref<4xf32, strided<[2]>>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %h = arith.constant 1.0 : f16
  // expected-error @below {{it takes f32 or f64}}
  %t = math.tanh %h : f16
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %h = arith.constant 1.0 : bf16
  // expected-error @below {{bf16 can only be moved}}
  %t = arith.addf %h, %h : bf16
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %v = vector.load %x[%task] : memref<8xf32>, vector<8xf32>
  // expected-error @below {{it takes one vector of i32}}
  %d = kernel.dot "u8" %v, %v, %v : (vector<8xf32>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %v = vector.load %x[%task] : memref<8xf32>, vector<8xf32>
  // expected-error @below {{it rounds lanes of f32 to i32}}
  %d = kernel.round %v : (vector<8xf32>) -> vector<4xi32>
  func.return
}

// -----

func.func @main(%x: memref<8xi32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xi32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xi32>) {
  %v = vector.load %x[%task] : memref<8xi32>, vector<8xi32>
  // expected-error @below {{it narrows lanes of i32 to i8}}
  %d = kernel.saturate %v : (vector<8xi32>) -> vector<8xi16>
  func.return
}

// -----

func.func @main(%x: memref<8xi8>) {
  kernel.launch @k tasks 1(%x) : (memref<8xi8>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xi8>) {
  %v = vector.load %x[%task] : memref<8xi8>, vector<8xi8>
  // expected-error @below {{it takes and gives one vector of i32 or f32}}
  %d = kernel.pin %v : (vector<8xi8>) -> vector<8xi8>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %v = vector.load %x[%task] : memref<8xf32>, vector<8xf32>
  // expected-error @below {{a kernel cannot use arith.sqrt}}
  %d = kernel.lanewise "arith.sqrt" %v : (vector<8xf32>) -> vector<8xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %v = vector.load %x[%task] : memref<8xf32>, vector<8xf32>
  // expected-error @below {{kernel.lanewise}}
  %d = kernel.lanewise "arith.extsi" %v : (vector<8xf32>) -> vector<8xi64>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %v = vector.load %x[%task] : memref<8xf32>, vector<8xf32>
  // expected-error @below {{each lane needs a position}}
  %d = kernel.gather %x[%v] : (memref<8xf32>, vector<8xf32>) -> vector<8xf32>
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  kernel.launch @k tasks 1(%x) : (memref<8xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  %zero = arith.constant 0 : index
  // expected-error @below {{the step must be positive}}
  scf.for %i = %zero to %task step %zero {
  }
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) {
  // expected-error @below {{no kernel @missing}}
  kernel.launch @missing tasks 1(%x) : (memref<8xf32>)
  func.return
}

// -----

func.func @main(%x: memref<4xf32>) {
  // expected-error @below {{the buffers do not have the sizes}}
  kernel.launch @k tasks 1(%x) : (memref<4xf32>)
  func.return
}
func.func private @k(%task: index, %x: memref<8xf32>) {
  func.return
}

// -----

func.func @main(%x: memref<8xf32>) -> memref<8xf32> {
  // expected-error @below {{each result must be its own memref.alloc}}
  func.return %x : memref<8xf32>
}

// -----

func.func @main(%x: memref<8xf32>) {
  // expected-error @below {{@main may only allocate buffers and launch}}
  %n = arith.constant 1 : index
  func.return
}

// -----

// expected-error @below {{a function must end with func.return}}
func.func @main(%x: memref<8xf32>) {
}
