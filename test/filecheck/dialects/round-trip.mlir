// RUN: itc-opt %s | itc-opt | filecheck %s
// RUN: itc-opt %s --mlir-print-op-generic | itc-opt | filecheck %s

// CHECK-LABEL: @constants(
func.func @constants() {
  // CHECK-NEXT: itc.constant dense<[0.0, -0.0]> : tensor<2xf32>
  %0 = itc.constant dense<[0.0, -0.0]> : tensor<2xf32>
  // CHECK-NEXT: itc.constant dense<1.234567e+06> : tensor<f32>
  %1 = itc.constant dense<1234567.0> : tensor<f32>
  // CHECK-NEXT: itc.constant dense<"0x000080FF"> : tensor<3xf32>
  %2 = itc.constant dense<0xFF800000> : tensor<3xf32>
  // CHECK-NEXT: itc.constant dense<[-8, 7]> : tensor<2xi4>
  %3 = itc.constant dense<[-8, 7]> : tensor<2xi4>
  // CHECK-NEXT: itc.constant {note} dense<[true, false]> : tensor<2xi1>
  %4 = itc.constant {note} dense<[true, false]> : tensor<2xi1>
  // CHECK-NEXT: itc.constant dense<> : tensor<0x2xf32>
  %5 = itc.constant dense<> : tensor<0x2xf32>
  func.return
}

// CHECK-LABEL: @fused(
func.func @fused(%x: tensor<1x2x5x5xf32>, %w: tensor<2x1x3x3xf32>) -> tensor<1x2x2x3xf32> {
  // CHECK-NEXT: itc.fused {
  // CHECK-NEXT: itc.conv %x, %w stride [2, 1] padding [0, 1, 0, 1] dilation [1, 2] groups 2 :
  // CHECK-NEXT: itc.clamp %y low -inf high 6.0 : tensor<1x2x2x3xf32> loc(#loc0)
  // CHECK-NEXT: itc.yield %z
  // CHECK-NEXT: } {itc.layout = array<i64: 0, 2, 3, 1>} : tensor<1x2x2x3xf32> loc(#loc1)
  %0 = itc.fused {
    %y = itc.conv %x, %w stride [2, 1] padding [0, 1, 0, 1] dilation [1, 2] groups 2 : (tensor<1x2x5x5xf32>, tensor<2x1x3x3xf32>) -> tensor<1x2x2x3xf32>
    %z = itc.clamp %y low -inf high 6.0 : tensor<1x2x2x3xf32> loc("stem.act")
    itc.yield %z : tensor<1x2x2x3xf32>
  } {itc.layout = array<i64: 0, 2, 3, 1>} : tensor<1x2x2x3xf32> loc("stem.conv"("model.py":7:0))
  func.return %0 : tensor<1x2x2x3xf32>
}

// CHECK: #loc0 = loc("stem.act")
// CHECK-NEXT: #loc1 = loc("stem.conv"("model.py":7:0))
