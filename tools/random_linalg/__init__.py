"""Random functions of linalg, tensor and arith ops, run by ITC and by upstream MLIR."""
