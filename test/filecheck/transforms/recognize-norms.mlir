// RUN: itc-opt %s --recognize-patterns | filecheck %s

// CHECK-LABEL: @rms_norm(
// CHECK-NEXT: itc.rms_norm %x epsilon 0.25
// CHECK-NEXT: func.return
func.func @rms_norm(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = itc.constant dense<2.0> : tensor<f32>
  %1 = itc.pow %x, %0 : (tensor<3x3xf32>, tensor<f32>) -> tensor<3x3xf32>
  %2 = itc.reduce "mean" %1 axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %3 = itc.constant dense<0.25> : tensor<f32>
  %4 = itc.add %2, %3 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %5 = itc.rsqrt %4 : tensor<3x1xf32>
  %6 = itc.mul %x, %5 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  func.return %6 : tensor<3x3xf32>
}

// CHECK-LABEL: @layer_norm(
// CHECK-NEXT: itc.layer_norm %x epsilon 0.25
// CHECK-NEXT: func.return
func.func @layer_norm(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = itc.reduce "mean" %x axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %1 = itc.sub %x, %0 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  %2 = itc.mul %1, %1 : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %3 = itc.reduce "sum" %2 axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %4 = itc.constant dense<3.0> : tensor<f32>
  %5 = itc.div %3, %4 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %6 = itc.constant dense<0.25> : tensor<f32>
  %7 = itc.add %5, %6 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %8 = itc.sqrt %7 : tensor<3x1xf32>
  %9 = itc.div %1, %8 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  func.return %9 : tensor<3x3xf32>
}

// CHECK-LABEL: @other_axis(
// CHECK-NOT: itc.rms_norm
// CHECK: func.return
func.func @other_axis(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = itc.constant dense<2.0> : tensor<f32>
  %1 = itc.pow %x, %0 : (tensor<3x3xf32>, tensor<f32>) -> tensor<3x3xf32>
  %2 = itc.reduce "mean" %1 axes [0] : (tensor<3x3xf32>) -> tensor<1x3xf32>
  %3 = itc.constant dense<0.25> : tensor<f32>
  %4 = itc.add %2, %3 : (tensor<1x3xf32>, tensor<f32>) -> tensor<1x3xf32>
  %5 = itc.rsqrt %4 : tensor<1x3xf32>
  %6 = itc.mul %x, %5 : (tensor<3x3xf32>, tensor<1x3xf32>) -> tensor<3x3xf32>
  func.return %6 : tensor<3x3xf32>
}

// CHECK-LABEL: @other_value(
// CHECK-NOT: itc.rms_norm
// CHECK: func.return
func.func @other_value(%x: tensor<3x3xf32>, %y: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = itc.constant dense<2.0> : tensor<f32>
  %1 = itc.pow %x, %0 : (tensor<3x3xf32>, tensor<f32>) -> tensor<3x3xf32>
  %2 = itc.reduce "mean" %1 axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %3 = itc.constant dense<0.25> : tensor<f32>
  %4 = itc.add %2, %3 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %5 = itc.rsqrt %4 : tensor<3x1xf32>
  %6 = itc.mul %y, %5 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  func.return %6 : tensor<3x3xf32>
}

// CHECK-LABEL: @unbiased_variance(
// CHECK-NOT: itc.{{.*}}_norm
// CHECK: func.return
func.func @unbiased_variance(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %0 = itc.reduce "mean" %x axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %1 = itc.sub %x, %0 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  %2 = itc.mul %1, %1 : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %3 = itc.reduce "sum" %2 axes [1] : (tensor<3x3xf32>) -> tensor<3x1xf32>
  %4 = itc.constant dense<2.0> : tensor<f32>
  %5 = itc.div %3, %4 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %6 = itc.constant dense<0.25> : tensor<f32>
  %7 = itc.add %5, %6 : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %8 = itc.sqrt %7 : tensor<3x1xf32>
  %9 = itc.div %1, %8 : (tensor<3x3xf32>, tensor<3x1xf32>) -> tensor<3x3xf32>
  func.return %9 : tensor<3x3xf32>
}
