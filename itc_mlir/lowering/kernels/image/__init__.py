"""Kernels over channels-last images. A matrix product is a 1x1 convolution."""
