// RUN: itc-opt %s --fold-constants | filecheck %s

// CHECK-LABEL: @chain(
// CHECK-NEXT: itc.constant dense<[2.0, 3.0]>
// CHECK-NEXT: itc.mul
// CHECK: func.return
func.func @chain(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<[3.0, 8.0]> : tensor<2xf32>
  %1 = itc.constant dense<1.0> : tensor<f32>
  %2 = itc.add %0, %1 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  %3 = itc.sqrt %2 : tensor<2xf32>
  %4 = itc.mul %x, %3 : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %4 : tensor<2xf32>
}

// CHECK-LABEL: @large_result_becomes_a_parameter(
// CHECK-NEXT: itc.parameter "constant" : tensor<3x4xf32>
// CHECK-NEXT: itc.mul
// CHECK: func.return
func.func @large_result_becomes_a_parameter(%x: tensor<1xf32>) -> tensor<3x4xf32> {
  %0 = itc.constant dense<[[0.5], [1.75], [0.75]]> : tensor<3x1xf32>
  %1 = itc.constant dense<[-1.0, -2.0, 2.0, -0.25]> : tensor<4xf32>
  %2 = itc.add %0, %1 : (tensor<3x1xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %3 = itc.mul %x, %2 : (tensor<1xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  func.return %3 : tensor<3x4xf32>
}

// CHECK-LABEL: @broadcast_weight(
// CHECK-NOT: itc.broadcast
// CHECK: itc.linear
// CHECK: func.return
func.func @broadcast_weight(%x: tensor<3x2xf32>) -> tensor<3x3xf32> {
  %0 = itc.constant dense<[0.5, 0.25]> : tensor<2xf32>
  %1 = itc.broadcast %0 : (tensor<2xf32>) -> tensor<3x2xf32>
  %2 = itc.linear %x, %1 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x3xf32>
  func.return %2 : tensor<3x3xf32>
}

// CHECK-LABEL: @broadcast_stays(
// CHECK: itc.broadcast
// CHECK: func.return
func.func @broadcast_stays(%x: tensor<1xf32>) -> tensor<100x100xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.broadcast %0 : (tensor<f32>) -> tensor<100x100xf32>
  func.return %1 : tensor<100x100xf32>
}

// CHECK-LABEL: @huge_result_stays(
// CHECK: itc.scan
// CHECK: func.return
func.func @huge_result_stays(%x: tensor<1xf32>) -> tensor<2000x1000xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.broadcast %0 : (tensor<f32>) -> tensor<2000x1000xf32>
  %2 = itc.scan "sum" %1 axis 0 : (tensor<2000x1000xf32>) -> tensor<2000x1000xf32>
  func.return %2 : tensor<2000x1000xf32>
}

// CHECK-LABEL: @dequantized_weight_stays(
// CHECK: itc.dequantize
// CHECK: func.return
func.func @dequantized_weight_stays(%x: tensor<1xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<[1, 2]> : tensor<2xi8>
  %1 = itc.constant dense<0.5> : tensor<f32>
  %2 = itc.constant dense<0> : tensor<i8>
  %3 = itc.dequantize %0, %1, %2 : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  func.return %3 : tensor<2xf32>
}

// CHECK-LABEL: @input_is_unknown(
// CHECK: itc.add
// CHECK: func.return
func.func @input_is_unknown(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.constant dense<1.0> : tensor<f32>
  %1 = itc.add %x, %0 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}
