// RUN: itc-opt %s -allow-unregistered-dialect -cse -canonicalize -mlir-print-ir-before=canonicalize -mlir-pass-statistics -o /dev/null 2>&1 | filecheck %s
// RUN: itc-opt %s --allow-unregistered-dialect --mlir-print-debuginfo --mlir-elide-elementsattrs-if-larger=2 | filecheck %s --check-prefix=PRINTED
// RUN: not itc-opt %s 2>&1 | filecheck %s --check-prefix=STRICT
// RUN: itc-opt -show-dialects | filecheck %s --check-prefix=DIALECTS

// CHECK-NOT: IR Dump Before cse
// CHECK: IR Dump Before canonicalize
// CHECK: Pass statistics report
// CHECK: 1 itc.reshape removed

// PRINTED: dense_resource<__elided__> : tensor<3xf32>
// PRINTED: loc("flags.mlir":20:3)

// STRICT: error: {{.*}}test.use

// DIALECTS: Available Dialects: affine,arith,builtin,{{.*}}itc

func.func @main() {
  %0 = itc.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
  %1 = itc.reshape %0 : (tensor<3xf32>) -> tensor<3xf32>
  "test.use"(%1) : (tensor<3xf32>) -> ()
  func.return
}
