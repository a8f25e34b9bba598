// RUN: itc-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: tensor<1x2x4x4xf32>, %w: tensor<2x3x1x1xf32>) {
  // expected-error @+1 {{the input has 2 channels, but the weight takes 3}}
  %0 = itc.conv %x, %w : (tensor<1x2x4x4xf32>, tensor<2x3x1x1xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>, %w: tensor<2x2x3x3xf32>) {
  // expected-error @+1 {{the result must be tensor<1x2x2x2xf32>}}
  %0 = itc.conv %x, %w : (tensor<1x2x4x4xf32>, tensor<2x2x3x3xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>, %w: tensor<2x2x1x1xf32>) {
  // expected-error @+1 {{0 groups}}
  %0 = itc.conv %x, %w groups 0 : (tensor<1x2x4x4xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{exceeds the padded input}}
  %0 = itc.max_pool %x size [5, 5] : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{must be positive}}
  %0 = itc.avg_pool %x size [1, 1] stride [0, 1] : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>, %y: tensor<3xf32>) {
  // expected-error @+1 {{do not broadcast}}
  %0 = itc.add %x, %y : (tensor<1x2x4x4xf32>, tensor<3xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>, %y: tensor<4xi32>) {
  // expected-error @+1 {{element types differ}}
  %0 = itc.mul %x, %y : (tensor<1x2x4x4xf32>, tensor<4xi32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{cannot reshape}}
  %0 = itc.reshape %x : (tensor<1x2x4x4xf32>) -> tensor<31xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{does not permute the axes}}
  %0 = itc.transpose %x [0, 1, 2, 2] : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{the slice leaves the input along axis 3}}
  %0 = itc.slice %x start [0, 0, 0, 1] : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{axis 4 is out of range}}
  %0 = itc.softmax %x axis 4 : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{itc.layout = array<i64: 0, 1> does not permute}}
  %0 = itc.relu %x {itc.layout = array<i64: 0, 1>} : tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<?xf32>) {
  // expected-error @+1 {{has no static shape}}
  %0 = itc.relu %x : tensor<?xf32>
  func.return
}

// -----

func.func @main(%x: tensor<2xf16>) {
  // expected-error @+1 {{must be float32 or float64}}
  %0 = itc.exp %x : tensor<2xf16>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{not yet defined}}
  %0 = itc.relu %0 : tensor<1x2x4x4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{value %y is not defined}}
  %0 = itc.relu %y : tensor<1x2x4x4xf32>
  func.return
}

// -----

module attributes {itc.weights = "absent.safetensors"} {
  // expected-error @+1 {{is missing}}
  %0 = itc.parameter "w" : tensor<2xf32>
}

// -----

func.func @main(%x: tensor<1x2x4x4xf32>) {
  // expected-error @+1 {{softmax is not elementwise}}
  %0 = itc.fused {
    %1 = itc.relu %x : tensor<1x2x4x4xf32>
    %2 = itc.softmax %1 axis 0 : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
    itc.yield %2 : tensor<1x2x4x4xf32>
  } : tensor<1x2x4x4xf32>
  func.return
}
