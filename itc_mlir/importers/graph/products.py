"""Matrix products. One with a constant matrix is a linear, whose kernel packs it ahead of time."""

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.values import Value


def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2 or not x.is_float:
        product = matmul(x, weight.transpose(reversed(range(weight.rank))))
    elif bias is None or bias.shape == weight.shape[:1]:
        return x.apply(itc.LinearOp, weight, bias and x.like(bias))
    else:
        product = x.apply(itc.LinearOp, weight)
    return product if bias is None else product + bias


def matmul(a: Value, b: Value) -> Value:
    """As in NumPy, either may be a vector."""
    if _is_weight(b):
        return linear(a, b.transpose([1, 0]), None)
    product = a.with_rank(2).apply(itc.MatmulOp, b.reshape([b.size, 1]) if b.rank == 1 else b)
    *batch, rows, columns = product.shape
    return product.reshape([*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)])


def gemm(a: Value, b: Value, bias: Value | None, alpha: float, beta: float) -> Value:
    if _is_weight(b) and alpha == beta == 1:
        return linear(a, b.transpose([1, 0]), bias)
    return scaled_sum(bias, beta, matmul(a, b), alpha)


def _is_weight(matrix: Value) -> bool:
    return matrix.rank == 2 and matrix.is_float and matrix.builder.is_constant(matrix)


def scaled_sum(bias: Value | None, beta: float, product: Value, alpha: float) -> Value:
    product = product if alpha == 1 else product * alpha
    if bias is None or beta == 0:
        return product  # Even a NaN in the bias is ignored.
    return product + (bias if beta == 1 else bias * beta)
