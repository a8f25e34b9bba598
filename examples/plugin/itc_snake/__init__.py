"""The Snake activation, `x + sin(x)²`, as a PyTorch op and as a plugin for ITC."""
