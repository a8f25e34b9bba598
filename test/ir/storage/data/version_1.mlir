builtin.module attributes {itc.version = 1 : i64, itc.weights = "version_1.safetensors", itc.weights_digest = "9a331e74b78d4dadca8e9b90f1f5f050"} {
  func.func @main(%0: tensor<1x3x5x5xf32>) -> tensor<1x12x3x3xf32> {
    %1 = itc.parameter "conv.weight" : tensor<12x3x3x3xf32>
    %2 = itc.parameter "conv.bias" : tensor<12xf32>
    %3 = itc.fused {
      %4 = itc.conv %0, %1, %2 : (tensor<1x3x5x5xf32>, tensor<12x3x3x3xf32>, tensor<12xf32>) -> tensor<1x12x3x3xf32>
      %5 = itc.relu %4 : tensor<1x12x3x3xf32> loc(#loc0)
      itc.yield %5 : tensor<1x12x3x3xf32>
    } {itc.layout = array<i64: 0, 2, 3, 1>} : tensor<1x12x3x3xf32> loc(#loc1)
    func.return %3 : tensor<1x12x3x3xf32>
  }
}
#loc0 = loc("relu"("model.py":3:0))
#loc1 = loc(fused["conv"("model.py":3:0), "bn"("model.py":3:0)])
