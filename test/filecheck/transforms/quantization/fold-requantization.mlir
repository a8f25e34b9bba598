// RUN: itc-opt %s --fold-requantization | filecheck %s

// CHECK-LABEL: @residual(
// CHECK-NOT: itc.relu
// CHECK-NOT: itc.dequantize
// CHECK: %[[ONE:.*]] = itc.constant dense<1.0> : tensor<f32>
// CHECK-NEXT: %[[ZERO:.*]] = itc.constant dense<0> : tensor<ui8>
// CHECK-NEXT: itc.quantize %{{.*}}, %[[ONE]], %[[ZERO]]
func.func @residual(%0: tensor<1x2x3x3xi32>, %1: tensor<1x2x3x3xui8>) -> tensor<1x2x3x3xui8> {
  %2 = itc.cast %0 : (tensor<1x2x3x3xi32>) -> tensor<1x2x3x3xf32>
  %3 = itc.constant dense<[[[0.013]], [[0.027]]]> : tensor<2x1x1xf32>
  %4 = itc.mul %2, %3 : (tensor<1x2x3x3xf32>, tensor<2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.constant dense<0.31> : tensor<f32>
  %6 = itc.add %4, %5 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %7 = itc.constant dense<0.011> : tensor<f32>
  %8 = itc.constant dense<7> : tensor<ui8>
  %9 = itc.dequantize %1, %7, %8 : (tensor<1x2x3x3xui8>, tensor<f32>, tensor<ui8>) -> tensor<1x2x3x3xf32>
  %10 = itc.add %6, %9 : (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %11 = itc.relu %10 : tensor<1x2x3x3xf32>
  %12 = itc.constant dense<0.03> : tensor<f32>
  %13 = itc.constant dense<0> : tensor<ui8>
  %14 = itc.quantize %11, %12, %13 : (tensor<1x2x3x3xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x3x3xui8>
  func.return %14 : tensor<1x2x3x3xui8>
}

// CHECK-LABEL: @relu_above_the_lowest_step_stays(
// CHECK: itc.relu
func.func @relu_above_the_lowest_step_stays(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xui8> {
  %1 = itc.relu %0 : tensor<1x2x4x4xf32>
  %2 = itc.constant dense<0.7> : tensor<f32>
  %3 = itc.constant dense<9> : tensor<ui8>
  %4 = itc.quantize %1, %2, %3 : (tensor<1x2x4x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x4x4xui8>
  func.return %4 : tensor<1x2x4x4xui8>
}

// CHECK-LABEL: @clamp_at_the_ends_goes(
// CHECK-NOT: itc.clamp
// CHECK: itc.quantize
func.func @clamp_at_the_ends_goes(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xui8> {
  %1 = itc.clamp %0 low 0.0 high 6.0 : tensor<1x2x4x4xf32>
  %2 = itc.constant dense<0.023529412> : tensor<f32>
  %3 = itc.constant dense<0> : tensor<ui8>
  %4 = itc.quantize %1, %2, %3 : (tensor<1x2x4x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x4x4xui8>
  func.return %4 : tensor<1x2x4x4xui8>
}

// CHECK-LABEL: @clamp_inside_the_range_stays(
// CHECK: itc.clamp
func.func @clamp_inside_the_range_stays(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xui8> {
  %1 = itc.clamp %0 low 0.0 high 6.0 : tensor<1x2x4x4xf32>
  %2 = itc.constant dense<0.07> : tensor<f32>
  %3 = itc.constant dense<0> : tensor<ui8>
  %4 = itc.quantize %1, %2, %3 : (tensor<1x2x4x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x4x4xui8>
  func.return %4 : tensor<1x2x4x4xui8>
}

// CHECK-LABEL: @negative_gain_keeps_relu_and_pool(
// CHECK: itc.relu
// CHECK: itc.max_pool {{.*}}xf32>
func.func @negative_gain_keeps_relu_and_pool(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x2x2xui8> {
  %1 = itc.relu %0 : tensor<1x2x4x4xf32>
  %2 = itc.max_pool %1 size [2, 2] stride [2, 2] : (tensor<1x2x4x4xf32>) -> tensor<1x2x2x2xf32>
  %3 = itc.constant dense<-1.0> : tensor<f32>
  %4 = itc.mul %2, %3 : (tensor<1x2x2x2xf32>, tensor<f32>) -> tensor<1x2x2x2xf32>
  %5 = itc.constant dense<0.7> : tensor<f32>
  %6 = itc.constant dense<200> : tensor<ui8>
  %7 = itc.quantize %4, %5, %6 : (tensor<1x2x2x2xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x2x2xui8>
  func.return %7 : tensor<1x2x2x2xui8>
}

// CHECK-LABEL: @pool_and_pad_move_integers(
// CHECK: itc.quantize
// CHECK: itc.pad {{.*}}xui8>
// CHECK: itc.max_pool {{.*}}xui8>
func.func @pool_and_pad_move_integers(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x2x2xui8> {
  %1 = itc.constant dense<-3.0e+38> : tensor<f32>
  %2 = itc.pad %0, %1 padding [0, 0, 0, 0, 0, 0, 1, 1] : (tensor<1x2x4x4xf32>, tensor<f32>) -> tensor<1x2x5x5xf32>
  %3 = itc.max_pool %2 size [2, 2] stride [2, 2] : (tensor<1x2x5x5xf32>) -> tensor<1x2x2x2xf32>
  %4 = itc.constant dense<[[[0.013]], [[0.027]]]> : tensor<2x1x1xf32>
  %5 = itc.mul %3, %4 : (tensor<1x2x2x2xf32>, tensor<2x1x1xf32>) -> tensor<1x2x2x2xf32>
  %6 = itc.constant dense<0.02> : tensor<f32>
  %7 = itc.constant dense<128> : tensor<ui8>
  %8 = itc.quantize %5, %6, %7 : (tensor<1x2x2x2xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x2x2xui8>
  func.return %8 : tensor<1x2x2x2xui8>
}

// CHECK-LABEL: @concat_and_views_move_integers(
// CHECK: itc.concat {{.*}}xui8>
// CHECK-NEXT: itc.transpose {{.*}}xui8>
// CHECK-NEXT: itc.reshape {{.*}}xui8>
func.func @concat_and_views_move_integers(%0: tensor<1x3x2xf32>, %1: tensor<1x3x2xf32>) -> tensor<3x4xui8> {
  %2 = itc.concat %0, %1 axis 0 : (tensor<1x3x2xf32>, tensor<1x3x2xf32>) -> tensor<2x3x2xf32>
  %3 = itc.transpose %2 [1, 0, 2] : (tensor<2x3x2xf32>) -> tensor<3x2x2xf32>
  %4 = itc.reshape %3 : (tensor<3x2x2xf32>) -> tensor<3x4xf32>
  %5 = itc.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %6 = itc.mul %4, %5 : (tensor<3x4xf32>, tensor<4xf32>) -> tensor<3x4xf32>
  %7 = itc.constant dense<3.1> : tensor<f32>
  %8 = itc.constant dense<128> : tensor<ui8>
  %9 = itc.quantize %6, %7, %8 : (tensor<3x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<3x4xui8>
  func.return %9 : tensor<3x4xui8>
}

// CHECK-LABEL: @shared_product_stays(
// CHECK: %[[SHARED:.*]] = itc.mul
// CHECK: itc.mul %[[SHARED]]
// CHECK: itc.add %{{.*}}, %[[SHARED]]
func.func @shared_product_stays(%0: tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32> {
  %1 = itc.constant dense<0.7> : tensor<f32>
  %2 = itc.mul %0, %1 : (tensor<1x2x4x4xf32>, tensor<f32>) -> tensor<1x2x4x4xf32>
  %3 = itc.constant dense<0.9> : tensor<f32>
  %4 = itc.constant dense<3> : tensor<ui8>
  %5 = itc.quantize %2, %3, %4 : (tensor<1x2x4x4xf32>, tensor<f32>, tensor<ui8>) -> tensor<1x2x4x4xui8>
  %6 = itc.cast %5 : (tensor<1x2x4x4xui8>) -> tensor<1x2x4x4xf32>
  %7 = itc.add %6, %2 : (tensor<1x2x4x4xf32>, tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  func.return %7 : tensor<1x2x4x4xf32>
}
