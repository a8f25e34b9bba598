"""Kernels over channels-last images: convolution, pooling, and matrix products as 1x1 convolution."""
