// RUN: itc-opt %s --split-per-channel-linear | filecheck %s

// CHECK-LABEL: @per_channel(
// CHECK:       [[SCALE:%\w+]] = itc.constant dense<0.5> : tensor<f32>
// CHECK:       [[W:%\w+]] = itc.dequantize %w, [[SCALE]]
// CHECK-NEXT:  [[SUMS:%\w+]] = itc.linear %x, [[W]] :
// CHECK-NEXT:  [[M:%\w+]] = itc.constant dense<[1.0, 0.25]>
// CHECK-NEXT:  [[SCALED:%\w+]] = itc.mul [[SUMS]], [[M]]
// CHECK-NEXT:  itc.add [[SCALED]], %b
func.func @per_channel(%x: tensor<3x2xf32>, %b: tensor<2xf32>) -> tensor<3x2xf32> {
  %w = itc.constant dense<[[127, -50], [-127, 50]]> : tensor<2x2xi8>
  %scale = itc.constant dense<[[0.5], [0.125]]> : tensor<2x1xf32>
  %zero = itc.constant dense<0> : tensor<i8>
  %0 = itc.dequantize %w, %scale, %zero : (tensor<2x2xi8>, tensor<2x1xf32>, tensor<i8>) -> tensor<2x2xf32>
  %1 = itc.linear %x, %0, %b : (tensor<3x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  func.return %1 : tensor<3x2xf32>
}

// CHECK-LABEL: @several_zero_points(
// CHECK-NOT:   itc.mul
func.func @several_zero_points(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %w = itc.constant dense<[[127, -50], [-127, 50]]> : tensor<2x2xi8>
  %scale = itc.constant dense<[[0.5], [0.125]]> : tensor<2x1xf32>
  %zero = itc.constant dense<[[1], [2]]> : tensor<2x1xi8>
  %0 = itc.dequantize %w, %scale, %zero : (tensor<2x2xi8>, tensor<2x1xf32>, tensor<2x1xi8>) -> tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %1 : tensor<3x2xf32>
}

// CHECK-LABEL: @scales_along_the_input(
// CHECK-NOT:   itc.mul
func.func @scales_along_the_input(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %w = itc.constant dense<[[127, -50], [-127, 50]]> : tensor<2x2xi8>
  %scale = itc.constant dense<[0.5, 0.125]> : tensor<2xf32>
  %zero = itc.constant dense<0> : tensor<i8>
  %0 = itc.dequantize %w, %scale, %zero : (tensor<2x2xi8>, tensor<2xf32>, tensor<i8>) -> tensor<2x2xf32>
  %1 = itc.linear %x, %0 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %1 : tensor<3x2xf32>
}
