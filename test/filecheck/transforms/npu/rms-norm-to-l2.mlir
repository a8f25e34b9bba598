// RUN: python -c "import numpy; numpy.save(r'%t.npy', numpy.float32([[1, -2, 3, 0], [0, 0, 0, 0]]))"
// RUN: itc-opt %s --rms-norm-to-l2='data="%t.npy"' 2>%t.err | filecheck %s
// RUN: filecheck %s --check-prefix=WARNING < %t.err
// RUN: itc-opt %s --rms-norm-to-l2 | filecheck %s --check-prefix=UNCHECKED

// The gain takes the root of the 4 features.
// CHECK:      [[GAIN:%\w+]] = itc.constant dense<[2.0, 4.0, 6.0, 8.0]>
// CHECK-NEXT: itc.mul {{%\w+}}, [[GAIN]]

// Epsilon matters to the second norm, whose input is small.
// CHECK:      itc.rms_norm {{%\w+}} epsilon 1.0e-05
// WARNING:    warning: itc.rms_norm at {{.*}} is kept: without epsilon, its result would grow by

// CHECK:      itc.l2_norm
// CHECK-NEXT: itc.constant dense<2.0>
// CHECK-NOT:  itc.rms_norm

// UNCHECKED-COUNT-2: itc.rms_norm
// UNCHECKED:         itc.l2_norm
func.func @main(%x: tensor<2x4xf32>) -> (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) {
  %gain = itc.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %0 = itc.rms_norm %x epsilon 1.0e-05 : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %1 = itc.mul %0, %gain : (tensor<2x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  %small = itc.constant dense<0.001> : tensor<f32>
  %2 = itc.mul %x, %small : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xf32>
  %3 = itc.rms_norm %2 epsilon 1.0e-05 : (tensor<2x4xf32>) -> tensor<2x4xf32>
  %4 = itc.rms_norm %x epsilon 0.0 : (tensor<2x4xf32>) -> tensor<2x4xf32>
  func.return %1, %3, %4 : tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>
}
