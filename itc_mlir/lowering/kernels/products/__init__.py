"""Register-tiled matrix products. A convolution is a product with one row per output pixel."""
