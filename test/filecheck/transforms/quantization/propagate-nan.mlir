// RUN: itc-opt %s --propagate-nan | filecheck %s

// CHECK-LABEL: func.func @static_range
// CHECK:      %[[SUM:.*]] = itc.reduce "sum" %x axes [1]
// CHECK-NEXT: %[[MARK:.*]] = itc.sub %[[SUM]], %[[SUM]]
// CHECK:      %[[Y:.*]] = itc.sub %y, %[[MARK]]
// CHECK-NEXT: return %[[Y]]
func.func @static_range(%x: tensor<2x4xf32>) -> tensor<2x3xf32> {
  %w = itc.constant dense<0.25> : tensor<3x4xf32>
  %scale = itc.constant dense<0.5> : tensor<f32>
  %zero = itc.constant dense<128> : tensor<ui8>
  %q = itc.quantize %x, %scale, %zero {itc.name = "fc.input"} : (tensor<2x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<2x4xui8>
  %d = itc.dequantize %q, %scale, %zero : (tensor<2x4xui8>, tensor<f32>, tensor<ui8>) -> tensor<2x4xf32>
  %y = itc.linear %d, %w : (tensor<2x4xf32>, tensor<3x4xf32>) -> tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK-LABEL: func.func @saturates_as_in_onnx
// CHECK-NOT: itc.reduce
func.func @saturates_as_in_onnx(%x: tensor<2x4xf32>) -> tensor<2x3xf32> {
  %w = itc.constant dense<0.25> : tensor<3x4xf32>
  %scale = itc.constant dense<0.5> : tensor<f32>
  %zero = itc.constant dense<128> : tensor<ui8>
  %q = itc.quantize %x, %scale, %zero : (tensor<2x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<2x4xui8>
  %d = itc.dequantize %q, %scale, %zero : (tensor<2x4xui8>, tensor<f32>, tensor<ui8>) -> tensor<2x4xf32>
  %y = itc.linear %d, %w : (tensor<2x4xf32>, tensor<3x4xf32>) -> tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}
