// RUN: itc-opt %s --fold-attention-scale | filecheck %s

!row = tensor<1x1x3x2xf32>

// CHECK-LABEL: @with_a_range(
// CHECK-DAG:   itc.constant dense<{{\[}}[0.5, 1.0], [1.5, 2.0]]>
// CHECK-DAG:   itc.constant dense<[2.0, 3.0]>
// CHECK:       [[SCALE:%\w+]] = itc.constant dense<0.125>
// CHECK-NEXT:  itc.quantize {{%\w+}}, [[SCALE]]
// CHECK:       itc.attention {{.*}} scale 1.0
func.func @with_a_range(%x: !row) -> !row {
  %w = itc.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %b = itc.constant dense<[4.0, 6.0]> : tensor<2xf32>
  %scale = itc.constant dense<0.25> : tensor<f32>
  %zero = itc.constant dense<128> : tensor<ui8>
  %0 = itc.linear %x, %w, %b : (!row, tensor<2x2xf32>, tensor<2xf32>) -> !row
  %1 = itc.quantize %0, %scale, %zero : (!row, tensor<f32>, tensor<ui8>) -> tensor<1x1x3x2xui8>
  %2 = itc.dequantize %1, %scale, %zero : (tensor<1x1x3x2xui8>, tensor<f32>, tensor<ui8>) -> !row
  %3 = itc.attention %2, %x, %x scale 0.5 : (!row, !row, !row) -> !row
  func.return %3 : !row
}

// Only the query's rows of a packed projection change.
// CHECK-LABEL: @packed(
// CHECK:       itc.constant dense<{{\[}}[0.5, 1.0], [1.5, 2.0], [5.0, 6.0], [7.0, 8.0]]>
// CHECK:       itc.attention {{.*}} scale 1.0
func.func @packed(%x: !row) -> !row {
  %w = itc.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]> : tensor<4x2xf32>
  %0 = itc.linear %x, %w : (!row, tensor<4x2xf32>) -> tensor<1x1x3x4xf32>
  %q = itc.slice %0 start [0, 0, 0, 0] : (tensor<1x1x3x4xf32>) -> !row
  %k = itc.slice %0 start [0, 0, 0, 2] : (tensor<1x1x3x4xf32>) -> !row
  %1 = itc.attention %q, %k, %x scale 0.5 : (!row, !row, !row) -> !row
  func.return %1 : !row
}

// CHECK-LABEL: @query_is_also_the_key(
// CHECK:       itc.attention {{.*}} scale 0.5
func.func @query_is_also_the_key(%x: !row) -> !row {
  %w = itc.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %0 = itc.linear %x, %w : (!row, tensor<2x2xf32>) -> !row
  %1 = itc.attention %0, %0, %x scale 0.5 : (!row, !row, !row) -> !row
  func.return %1 : !row
}

// CHECK-LABEL: @query_is_returned(
// CHECK:       itc.attention {{.*}} scale 0.5
func.func @query_is_returned(%x: !row) -> (!row, !row) {
  %w = itc.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %0 = itc.linear %x, %w : (!row, tensor<2x2xf32>) -> !row
  %1 = itc.attention %0, %x, %x scale 0.5 : (!row, !row, !row) -> !row
  func.return %0, %1 : !row, !row
}

// CHECK-LABEL: @query_is_normalized(
// CHECK:       itc.attention {{.*}} scale 0.5
func.func @query_is_normalized(%x: !row) -> !row {
  %w = itc.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %0 = itc.linear %x, %w : (!row, tensor<2x2xf32>) -> !row
  %1 = itc.rms_norm %0 epsilon 0.25 : (!row) -> !row
  %2 = itc.attention %1, %x, %x scale 0.5 : (!row, !row, !row) -> !row
  func.return %2 : !row
}
