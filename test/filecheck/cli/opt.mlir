// RUN: itc-opt --fuse-epilogues --canonicalize %s | filecheck %s --check-prefix=FUSED-FIRST
// RUN: itc-opt --canonicalize --fuse-epilogues < %s | filecheck %s
// RUN: itc-opt %s --pass-pipeline='builtin.module(func.func(canonicalize), fuse-epilogues)' | filecheck %s
// RUN: itc-opt %s -canonicalize --mlir-print-ir-after-all --mlir-timing -o /dev/null 2>&1 | filecheck %s --check-prefix=REPORT
// RUN: not itc-opt %s --canonicalise 2>&1 | filecheck %s --check-prefix=UNKNOWN

// CHECK-NOT: itc.fused
// CHECK: itc.silu

// FUSED-FIRST: itc.fused
// FUSED-FIRST-NOT: itc.silu

// REPORT: IR Dump After canonicalize
// REPORT: itc.silu
// REPORT: Execution time report
// REPORT: % canonicalize

// UNKNOWN: did you mean --canonicalize?

func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.sigmoid %x : tensor<2xf32>
  %1 = itc.mul %x, %0 : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %1 : tensor<2xf32>
}
