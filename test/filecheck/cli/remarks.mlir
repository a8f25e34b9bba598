// RUN: itc-opt %s --split-input-file --verify-diagnostics --fuse-conv-bn-relu
// RUN: itc-opt %s --split-input-file --remarks --fuse-conv-bn-relu -o /dev/null 2>&1 | filecheck %s
// RUN: itc-opt %s --split-input-file --fuse-conv-bn-relu 2>&1 | filecheck %s --check-prefix=QUIET

// CHECK: remarks.mlir:10:3: remark: itc.conv in stem.conv is not fused: it has several readers
// QUIET-NOT: remark

func.func @main(%x: tensor<1x2x3x3xf32>, %w: tensor<2x2x1x1xf32>) -> (tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>) {
  // expected-remark @below {{several readers, func.return and itc.relu}}
  %0 = itc.conv %x, %w : (tensor<1x2x3x3xf32>, tensor<2x2x1x1xf32>) -> tensor<1x2x3x3xf32> loc("stem.conv")
  // expected-remark-re @+1 {{the result of itc.{{[a-z]+}} goes to memory}}
  %1 = itc.relu %0 : tensor<1x2x3x3xf32>
  func.return %0, %1 : tensor<1x2x3x3xf32>, tensor<1x2x3x3xf32>
}

// -----

func.func @main(%x: tensor<1x2x3x3xf32>, %v: tensor<2xf32>) -> tensor<1x2x3x3xf32> {
  %0 = itc.batch_norm %x, %v, %v, %v, %v epsilon 0.1 : (tensor<1x2x3x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<1x2x3x3xf32>
  // expected-remark @above {{is not folded into weights: its input is an argument}}
  %1 = itc.relu %0 : tensor<1x2x3x3xf32> // expected-remark {{its input is itc.batch_norm}}
  func.return %1 : tensor<1x2x3x3xf32>
}
