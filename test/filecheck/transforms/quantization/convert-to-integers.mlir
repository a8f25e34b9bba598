// RUN: itc-opt %s --convert-to-integers | filecheck %s

// CHECK-LABEL: @conv(
// CHECK: itc.conv %{{.*}} padding [1, 1, 1, 1] zero_point 3 {{.*}}xi32>
// CHECK-NEXT: itc.cast
// CHECK-NEXT: itc.constant dense<[{{.}}[0.25]], {{.}}[1.0]]]>
// CHECK-NEXT: itc.mul
// CHECK: itc.add
func.func @conv(%0: tensor<1x2x3x3xui8>) -> tensor<1x2x5x5xf32> {
  %1 = itc.constant dense<0.5> : tensor<f32>
  %2 = itc.constant dense<3> : tensor<ui8>
  %3 = itc.dequantize %0, %1, %2 : (tensor<1x2x3x3xui8>, tensor<f32>, tensor<ui8>) -> tensor<1x2x3x3xf32>
  %4 = itc.constant dense<[[[[1]], [[-2]]], [[[3]], [[4]]]]> : tensor<2x2x1x1xi8>
  %5 = itc.constant dense<[[[[0.5]]], [[[2.0]]]]> : tensor<2x1x1x1xf32>
  %6 = itc.constant dense<0> : tensor<i8>
  %7 = itc.dequantize %4, %5, %6 : (tensor<2x2x1x1xi8>, tensor<2x1x1x1xf32>, tensor<i8>) -> tensor<2x2x1x1xf32>
  %8 = itc.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %9 = itc.conv %3, %7, %8 padding [1, 1, 1, 1] : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>, tensor<2xf32>) -> tensor<1x2x5x5xf32>
  func.return %9 : tensor<1x2x5x5xf32>
}

// CHECK-LABEL: @signed_input_becomes_unsigned(
// CHECK: itc.linear %{{.*}} zero_point 123 : (tensor<3x2xui8>
func.func @signed_input_becomes_unsigned(%0: tensor<3x2xi8>) -> tensor<3x2xf32> {
  %1 = itc.constant dense<0.5> : tensor<f32>
  %2 = itc.constant dense<-5> : tensor<i8>
  %3 = itc.dequantize %0, %1, %2 : (tensor<3x2xi8>, tensor<f32>, tensor<i8>) -> tensor<3x2xf32>
  %4 = itc.constant dense<[[1, -2], [3, 4]]> : tensor<2x2xi8>
  %5 = itc.constant dense<0.25> : tensor<f32>
  %6 = itc.constant dense<0> : tensor<i8>
  %7 = itc.dequantize %4, %5, %6 : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %8 = itc.linear %3, %7 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %8 : tensor<3x2xf32>
}

// CHECK-LABEL: @sixteen_bits_get_long_sums(
// CHECK: itc.linear {{.*}} -> tensor<3x2xi64>
func.func @sixteen_bits_get_long_sums(%0: tensor<3x2xui16>) -> tensor<3x2xf32> {
  %1 = itc.constant dense<0.5> : tensor<f32>
  %2 = itc.constant dense<300> : tensor<ui16>
  %3 = itc.dequantize %0, %1, %2 : (tensor<3x2xui16>, tensor<f32>, tensor<ui16>) -> tensor<3x2xf32>
  %4 = itc.constant dense<[[1, -2], [3, 4]]> : tensor<2x2xi8>
  %5 = itc.constant dense<0.25> : tensor<f32>
  %6 = itc.constant dense<0> : tensor<i8>
  %7 = itc.dequantize %4, %5, %6 : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %8 = itc.linear %3, %7 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %8 : tensor<3x2xf32>
}

// CHECK-LABEL: @groups(
// CHECK: itc.dynamic_quantize
// CHECK-NOT: itc.dequantize
// CHECK: itc.grouped_linear {{.*}} group 8
func.func @groups(%0: tensor<3x16xf32>) -> tensor<3x1xf32> {
  %1, %2 = itc.dynamic_quantize %0 group 8 : (tensor<3x16xf32>) -> (tensor<3x16xi8>, tensor<3x2xf32>)
  %3 = itc.constant dense<0> : tensor<i8>
  %4 = itc.dequantize %1, %2, %3 group 8 axis 1 : (tensor<3x16xi8>, tensor<3x2xf32>, tensor<i8>) -> tensor<3x16xf32>
  %5 = itc.constant dense<[[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]]> : tensor<1x16xui4>
  %6 = itc.constant dense<[[0.5, 0.25]]> : tensor<1x2xf32>
  %7 = itc.constant dense<[[7, 3]]> : tensor<1x2xui4>
  %8 = itc.dequantize %5, %6, %7 group 8 axis 1 : (tensor<1x16xui4>, tensor<1x2xf32>, tensor<1x2xui4>) -> tensor<1x16xf32>
  %9 = itc.linear %4, %8 : (tensor<3x16xf32>, tensor<1x16xf32>) -> tensor<3x1xf32>
  func.return %9 : tensor<3x1xf32>
}

// CHECK-LABEL: @scales_by_pixel(
// CHECK: itc.dynamic_quantize %0 group 8 axis 1
// CHECK: itc.gather {{.*}} -> tensor<1x2x2x8xi8>
// CHECK: itc.grouped_linear {{.*}} group 8 {{.*}} -> tensor<1x2x1xf32>
// CHECK-NOT: itc.conv
func.func @scales_by_pixel(%0: tensor<1x8x5xf32>) -> tensor<1x1x2xf32> {
  %1, %2 = itc.dynamic_quantize %0 group 8 axis 1 : (tensor<1x8x5xf32>) -> (tensor<1x8x5xi8>, tensor<1x1x5xf32>)
  %3 = itc.constant dense<0> : tensor<i8>
  %4 = itc.dequantize %1, %2, %3 group 8 axis 1 : (tensor<1x8x5xi8>, tensor<1x1x5xf32>, tensor<i8>) -> tensor<1x8x5xf32>
  %5 = itc.constant dense<[[[1, 2], [3, 4], [5, 6], [7, 8], [9, 8], [7, 6], [5, 4], [3, 2]]]> : tensor<1x8x2xi8>
  %6 = itc.constant dense<0.5> : tensor<f32>
  %7 = itc.dequantize %5, %6, %3 : (tensor<1x8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8x2xf32>
  %8 = itc.conv %4, %7 stride [2] : (tensor<1x8x5xf32>, tensor<1x8x2xf32>) -> tensor<1x1x2xf32>
  func.return %8 : tensor<1x1x2xf32>
}

// CHECK-LABEL: @input_scales_along_the_sum_stay(
// CHECK: itc.linear {{.*}} -> tensor<3x2xf32>
func.func @input_scales_along_the_sum_stay(%0: tensor<3x2xui8>) -> tensor<3x2xf32> {
  %1 = itc.constant dense<[0.5, 2.0]> : tensor<2xf32>
  %2 = itc.constant dense<0> : tensor<ui8>
  %3 = itc.dequantize %0, %1, %2 : (tensor<3x2xui8>, tensor<2xf32>, tensor<ui8>) -> tensor<3x2xf32>
  %4 = itc.constant dense<[[1, -2], [3, 4]]> : tensor<2x2xi8>
  %5 = itc.constant dense<0.25> : tensor<f32>
  %6 = itc.constant dense<0> : tensor<i8>
  %7 = itc.dequantize %4, %5, %6 : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %8 = itc.linear %3, %7 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %8 : tensor<3x2xf32>
}

// CHECK-LABEL: @float_input_stays(
// CHECK: itc.linear {{.*}} -> tensor<3x2xf32>
func.func @float_input_stays(%0: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %1 = itc.constant dense<[[1, -2], [3, 4]]> : tensor<2x2xi8>
  %2 = itc.constant dense<0.25> : tensor<f32>
  %3 = itc.constant dense<0> : tensor<i8>
  %4 = itc.dequantize %1, %2, %3 : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %5 = itc.linear %0, %4 : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  func.return %5 : tensor<3x2xf32>
}
