// RUN: itc-opt %s --split-input-file --convert-itc-to-linalg | filecheck %s

// Padding, then the sums, then the bias and the epilogue in one loop nest.
func.func @main(%x: tensor<1x3x8x8xf32>, %w: tensor<4x3x3x3xf32>, %b: tensor<4xf32>) -> tensor<1x4x4x4xf32> {
  %y = itc.fused {
    %c = itc.conv %x, %w, %b stride [2, 2] padding [1, 1, 1, 1] : (tensor<1x3x8x8xf32>, tensor<4x3x3x3xf32>, tensor<4xf32>) -> tensor<1x4x4x4xf32>
    %r = itc.relu %c : tensor<1x4x4x4xf32>
    itc.yield %r : tensor<1x4x4x4xf32>
  } : tensor<1x4x4x4xf32>
  return %y : tensor<1x4x4x4xf32>
}

// CHECK-LABEL: func.func @main
// CHECK:       tensor.pad %x low[0, 0, 1, 1] high[0, 0, 0, 0]
// CHECK:       linalg.conv_2d_nchw_fchw {dilations = dense<1> : tensor<2xi64>, strides = dense<2> : tensor<2xi64>}
// CHECK:       linalg.generic
// CHECK:         arith.addf
// CHECK:         arith.maximumf
// CHECK-NOT:   linalg.generic
// CHECK:       return

// -----

// Types become signless, and the signature remembers what callers pass.
func.func @main(%x: tensor<2x8xui8>, %w: tensor<3x8xi4>) -> tensor<2x3xi32> {
  %y = itc.linear %x, %w zero_point 128 : (tensor<2x8xui8>, tensor<3x8xi4>) -> tensor<2x3xi32>
  return %y : tensor<2x3xi32>
}

// CHECK-LABEL: func.func @main
// CHECK-SAME:  tensor<2x8xi8> {itc.element_type = ui8}
// CHECK-SAME:  tensor<3x8xi8> {itc.element_type = i4}
// CHECK-NOT:   unrealized_conversion_cast
// CHECK:         arith.extui
// CHECK:         arith.subi
// CHECK:         arith.extsi
// CHECK:         arith.muli
// CHECK-NOT:   unrealized_conversion_cast
// CHECK:       return

// -----

// A constant of one element moves into the body, and an index is checked before it is used.
func.func @main(%table: tensor<5x3xf32>, %ids: tensor<2xi64>) -> tensor<2x3xf32> {
  %half = itc.constant dense<0.5> : tensor<f32>
  %rows = itc.gather %table, %ids axis 0 : (tensor<5x3xf32>, tensor<2xi64>) -> tensor<2x3xf32>
  %y = itc.mul %rows, %half : (tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// CHECK-LABEL: func.func @main
// CHECK-NOT:   dense
// CHECK:         cf.assert {{.*}}out of range for an axis of size 5
// CHECK:         tensor.extract %table
// CHECK:       linalg.generic
// CHECK:         arith.constant 5.000000e-01 : f32

// -----

// A reshape moves no data, and ops of other dialects stay as they are.
func.func @main(%x: tensor<2x3x4xf32>) -> tensor<2x4x3xf32> {
  %y = itc.reshape %x : (tensor<2x3x4xf32>) -> tensor<2x4x3xf32>
  %z = arith.negf %y : tensor<2x4x3xf32>
  return %z : tensor<2x4x3xf32>
}

// CHECK-LABEL: func.func @main
// CHECK-NEXT:  tensor.collapse_shape %x {{.*}} into tensor<2x12xf32>
// CHECK-NEXT:  tensor.expand_shape {{.*}} into tensor<2x4x3xf32>
// CHECK-NEXT:  arith.negf
// CHECK-NEXT:  return
