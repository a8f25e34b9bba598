// RUN: itc-opt %s --fuse-conv-bn-relu | itc-opt | filecheck %s
// RUN: itc-opt %s --fuse-conv-bn-relu -o %t.mlir && itc-opt %t.mlir | filecheck %s
// RUN: itc-opt %s --export-linalg | itc-opt | filecheck %s --check-prefix=ELIDED

// CHECK: itc.fused
// CHECK-NEXT: itc.conv
// CHECK-NEXT: itc.sub
// CHECK-NEXT: itc.mul
// CHECK-NEXT: itc.add
// CHECK-NEXT: itc.relu
// CHECK-NEXT: itc.yield

// ELIDED: itc.parameter "__elided__"
// ELIDED: linalg.conv_2d_nchw_fchw

func.func @main(%x: tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32> {
  %w = itc.parameter "w" : tensor<2x2x1x1xf32>
  %mean = itc.parameter "mean" : tensor<2xf32>
  %variance = itc.parameter "variance" : tensor<2xf32>
  %gain = itc.parameter "gain" : tensor<2xf32>
  %bias = itc.parameter "bias" : tensor<2xf32>
  %0 = itc.conv %x, %w : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32>
  %1 = itc.batch_norm %0, %mean, %variance, %gain, %bias epsilon 1.0e-05 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.relu %1 : tensor<1x2x3x3xf32>
  func.return %2 : tensor<1x2x3x3xf32>
}
