// RUN: not itc-opt %s --load-plugin %S/broken_passes.py --raises 2>&1 | filecheck %s --check-prefix=RAISES
// RUN: not itc-opt %s --load-plugin %S/broken_passes.py --cse --corrupts --mlir-print-ir-after-failure 2>&1 | filecheck %s --check-prefix=FAILURE
// RUN: not itc-opt %s --load-plugin %S/broken_passes.py --cse --raises --mlir-pass-pipeline-crash-reproducer=%t.mlir
// RUN: filecheck %s --check-prefix=REPRODUCER < %t.mlir
// RUN: not itc-opt %t.mlir --load-plugin %S/broken_passes.py --run-reproducer 2>&1 | filecheck %s --check-prefix=RAISES
// RUN: itc-opt %s --default-pipeline --mlir-print-ir-after-change --mlir-timing -o /dev/null 2>&1 | filecheck %s --check-prefix=CHANGE
// RUN: itc-opt %s --entry=model --view-op-graph -o /dev/null 2>&1 | filecheck %s --check-prefix=GRAPH

func.func @model(%x: tensor<4xf32>) -> tensor<4xf32> {
  %unused = itc.exp %x : tensor<4xf32>
  %negated = itc.neg %x : tensor<4xf32> loc("say \"no\"")
  %y = itc.relu %negated : tensor<4xf32> loc("head"("model.py":7:0))
  func.return %y : tensor<4xf32>
}

// RAISES: error: pass raises failed on itc.relu at head (model.py:7): AttributeError
// RAISES-NEXT: Traceback
// RAISES: return op.slope

// FAILURE-NOT: IR Dump After cse
// FAILURE: IR Dump After corrupts Failed
// FAILURE: "itc.relu"()
// FAILURE: the module is invalid after pass corrupts

// REPRODUCER-NOT: itc.exp
// REPRODUCER: itc.relu
// REPRODUCER: pipeline: "raises{}"

// CHANGE: IR Dump After simplify
// CHANGE-NOT: IR Dump After lower-quantization
// CHANGE: IR Dump After fuse-epilogues
// CHANGE-NOT: IR Dump After assign-layouts
// CHANGE: IR Dump After default-pipeline
// CHANGE: Execution time report
// CHANGE: default-pipeline
// CHANGE-NEXT: simplify
// CHANGE: assign-layouts

// GRAPH: digraph G {
// GRAPH: label = "func.func\nmain"
// GRAPH: [[NEG:v[0-9]+]] [label = "itc.neg\nsay \"no\""]
// GRAPH: [[RELU:v[0-9]+]] [label = "itc.relu\nhead"]
// GRAPH: [[NEG]] -> [[RELU]] [label = "tensor<4xf32>"]
