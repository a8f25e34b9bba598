// RUN: itc-opt %s --quantize=recipe=w8a8-dynamic | filecheck %s

// CHECK-LABEL: @main(
// CHECK: itc.hadamard %0, %{{.*}} group 8 {itc.name = "linear.input_rotated"}
// CHECK-NEXT: itc.dynamic_quantize %{{.*}} group 8 {itc.name = "linear.input"}
// CHECK: itc.dequantize {{.*}} group 8 axis 1
// CHECK: itc.parameter "linear.weight" : tensor<1x8xi8>
// CHECK: itc.dequantize
// CHECK-NEXT: itc.linear
func.func @main(%0: tensor<3x8xf32>) -> tensor<3x1xf32> {
  %1 = itc.constant dense<[[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]]> : tensor<1x8xf32>
  %2 = itc.linear %0, %1 : (tensor<3x8xf32>, tensor<1x8xf32>) -> tensor<3x1xf32>
  func.return %2 : tensor<3x1xf32>
}
