"""PyTorch models as native code: `compile`, `accelerate`, `torch.compile` and `compile_llm`."""
