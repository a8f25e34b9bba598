// RUN: itc-opt %s --remove-quantization | filecheck %s
// RUN: not itc-opt %s --convert-to-integers --remove-quantization 2>&1 | filecheck %s --check-prefix=LOWERED

// LOWERED: itc.linear at remove-quantization.mlir:17 is already lowered to integers

// CHECK-LABEL: @static(
// CHECK-NEXT:  [[W:%\w+]] = itc.constant dense<{{\[}}[63.5, -25.0], [-2.0, 1.0]]>
// CHECK-NEXT:  itc.linear %x, [[W]]
// CHECK-NEXT:  func.return
func.func @static(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %w = itc.constant dense<[[127, -50], [-4, 2]]> : tensor<2x2xi8>
  %scale = itc.constant dense<0.5> : tensor<f32>
  %zero = itc.constant dense<0> : tensor<i8>
  %0 = itc.quantize %x, %scale, %zero : (tensor<3x2xf32>, tensor<f32>, tensor<i8>) -> tensor<3x2xi8>
  %1 = itc.dequantize %0, %scale, %zero : (tensor<3x2xi8>, tensor<f32>, tensor<i8>) -> tensor<3x2xf32>
  %2 = itc.dequantize %w, %scale, %zero : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %3 = itc.linear %1, %2 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @dynamic(
// CHECK-NEXT:  func.return %x
func.func @dynamic(%x: tensor<3x8xf32>) -> tensor<3x8xf32> {
  %zero = itc.constant dense<0> : tensor<i8>
  %0, %1 = itc.dynamic_quantize %x group 8 : (tensor<3x8xf32>) -> (tensor<3x8xi8>, tensor<3x1xf32>)
  %2 = itc.dequantize %0, %1, %zero group 8 axis 1 : (tensor<3x8xi8>, tensor<3x1xf32>, tensor<i8>) -> tensor<3x8xf32>
  func.return %2 : tensor<3x8xf32>
}
