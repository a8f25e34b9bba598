"""Parses one tensor's entry in each version of AIMET's encodings. The caller names it in errors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from itc_mlir.dialects.types import F32, F64, I64, Array
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.transforms.handover.encoding import Encoding

Complain = Callable[[str], None]

_INTEGER_TYPES = {f"{u}int{bits}": bits for u in ("", "u") for bits in (2, 4, 8, 16, 32)}
_LAYOUTS = ("PER_TENSOR", "PER_CHANNEL", "PER_BLOCK", "LPBQ")


def from_version_0(channels: Any, complain: Complain) -> Encoding | None:
    """A list with one object for the tensor, or one for each channel. None means plain float."""
    if not isinstance(channels, list) or not channels:
        raise FormatError("expected a list of one or more objects")
    found = [_channel(_object(channel), complain) for channel in channels]
    if len({one and (one.bits, one.symmetric) for one in found}) > 1:
        raise FormatError("its channels differ in bit width or symmetry")
    if not (grids := [one for one in found if one]):
        return None
    scale, zero_point = [one.scale for one in grids], [one.zero_point for one in grids]
    return _checked(replace(grids[0], scale=np.stack(scale), zero_point=np.stack(zero_point)))


def from_version_1(entry: dict[str, Any]) -> Encoding | None:
    bits = _integer(entry, "bw", 2, 32)
    if _is_float(entry, bits):
        return None
    if (layout := entry.get("enc_type")) not in _LAYOUTS:
        raise UnsupportedError(f"enc_type must be one of {', '.join(_LAYOUTS)}, not {layout!r}")
    if "zero_point_shift" in entry and _numbers(entry, "zero_point_shift").any():
        raise UnsupportedError("zero_point_shift puts zero between two steps of the grid")
    scale, offset = _numbers(entry, "scale").reshape(-1), _numbers(entry, "offset").reshape(-1)
    if len(scale) != len(offset) or (layout == "PER_TENSOR" and len(scale) > 1):
        raise FormatError(f"it is {layout}, with {len(scale)} scales and {len(offset)} offsets")
    if layout == "LPBQ":
        factors = _whole(_numbers(entry, "per_block_int_scale"), "per_block_int_scale")
        if factors.size % len(scale) or (offset != -(2 ** (bits - 1))).any():
            raise FormatError("LPBQ needs symmetric offsets, and equally many blocks a channel")
        bits = _integer(entry, "compressed_bw", 2, bits)
        scale = (factors.reshape(len(scale), -1) * scale[:, None]).reshape(-1)
        offset = np.full_like(scale, -(2 ** (bits - 1)))
    block = _integer(entry, "block_size", 1) if layout in ("PER_BLOCK", "LPBQ") else None
    symmetric = _flag(entry, "is_sym")
    return _checked(Encoding(bits, scale, -_whole(offset, "offset"), symmetric, block=block))


def from_version_2(entry: dict[str, Any]) -> Encoding:
    if not isinstance(dtype := _field(entry, "output_dtype"), str) or dtype not in _INTEGER_TYPES:
        raise UnsupportedError(f"output_dtype is {dtype!r}, and ITC quantizes only to integers")
    bits, signed, scale = _INTEGER_TYPES[dtype], dtype.startswith("int"), _scale_2(entry)
    stored = _optional_numbers(entry, "y_zero_point")
    if stored.size > 1 and stored.shape != scale.shape:
        raise FormatError(f"the scale is {[*scale.shape]}, but the zero point {[*stored.shape]}")
    if (stored == -0.5).any():
        raise UnsupportedError("a zero point of -0.5 puts zero between two steps of the grid")
    stored = _whole(np.resize(stored, scale.shape), "y_zero_point")
    block = _integer(entry, "block_size", 1) if entry.get("block_size") else None
    axis = _integer(entry, "axis", -32, 31) if block or scale.size > 1 else None
    if scale.ndim > 1 and scale.size > 1 and not block:
        raise FormatError("nested scales need a block_size")
    zero_point, symmetric = stored + signed * 2 ** (bits - 1), signed and not stored.any()
    return _checked(Encoding(bits, scale, zero_point, symmetric, signed, axis, block))


def _scale_2(entry: dict[str, Any]) -> Array:
    """Two-level scales are multiplied out."""
    nested = entry.get("y_scale")
    try:
        if nested is None and "per_block_int_scale" in entry:
            factors = _numbers(entry, "per_block_int_scale")
            return factors * _numbers(entry, "per_channel_float_scale")
        if not isinstance(nested, dict):
            return _numbers(entry, "y_scale")
        steps = _numbers(nested, "x")
        scale, zero_point = _numbers(nested, "x_scale"), _optional_numbers(nested, "x_zero_point")
        return (steps - _spread(zero_point, steps, nested)) * _spread(scale, steps, nested)
    except (ValueError, IndexError):
        raise FormatError("the shapes of its two levels of scales do not fit") from None


def _spread(entries: Array, steps: Array, nested: dict[str, Any]) -> Array:
    """Expand the values in the way that DequantizeLinear applies its scale to its input."""
    if entries.size == 1:
        return entries.reshape(())
    axis = _integer({"axis": 1} | nested, "axis", -steps.ndim, steps.ndim - 1) % steps.ndim
    if nested.get("block_size"):
        return entries.take(np.arange(steps.shape[axis]) // _integer(nested, "block_size", 1), axis)
    return entries.reshape(-1, *[1] * (steps.ndim - 1 - axis)) if entries.ndim == 1 else entries


def _channel(entry: dict[str, Any], complain: Complain) -> Encoding | None:
    bits = _integer(entry, "bitwidth", 2, 32)
    if _is_float(entry, bits):
        return None
    symmetric = _flag(entry, "is_symmetric")
    ends = [_number(entry, key) for key in ("min", "max")] if {"min", "max"} <= {*entry} else None
    if ends and ends[0] > ends[1]:
        raise FormatError(f"min {ends[0]:g} is above max {ends[1]:g}")
    if ends and max(map(abs, ends)) > np.finfo(F32).max.item():
        raise FormatError("min and max must fit in float32")
    if ends and not {"scale", "offset"} & {*entry}:
        return Encoding.of_range(ends[0], ends[1], bits, symmetric)
    scale, offset = _number(entry, "scale"), _whole(np.array(_number(entry, "offset")), "offset")
    if ends and offset > 0 > ends[0]:
        complain(f"offset {offset} is positive beside a negative min, and is read as {-offset}")
        offset = -offset
    encoding = _checked(Encoding(bits, np.array(scale), -offset, symmetric))
    # Some tools store the observed range, and a strictly symmetric grid is one step short.
    slack = scale * (1.01 + 2**bits * 1e-5)
    if ends and np.abs(np.subtract(ends, encoding.ends)).max() > slack:
        low, high = encoding.ends
        complain(
            f"scale {scale:g} and offset {offset} span [{low:g}, {high:g}], but min and max are "
            f"[{ends[0]:g}, {ends[1]:g}]; the scale and the offset are used"
        )
    return encoding


def _checked(encoding: Encoding) -> Encoding:
    with np.errstate(over="ignore"):
        scale, zero_point = encoding.scale.astype(F32), np.asarray(encoding.zero_point)
    if (bad := ~(np.isfinite(scale) & (scale > 0))).any():
        raise FormatError(f"a scale must be a positive float32, not {encoding.scale[bad][0]:g}")
    if (bad := (zero_point < 0) | (zero_point >= 2**encoding.bits)).any():
        raise FormatError(
            f"zero is not on its {encoding.bits}-bit grid: the offset is {-zero_point[bad][0]}, "
            f"outside [{1 - 2**encoding.bits}, 0]"
        )
    shape = () if scale.size == 1 and not encoding.block else scale.shape
    return replace(encoding, scale=scale.reshape(shape), zero_point=zero_point.reshape(shape))


def _is_float(entry: dict[str, Any], bits: int) -> bool:
    dtype = str(entry.get("dtype", "int")).lower()
    if dtype not in ("int", "float"):
        raise FormatError(f"dtype must be int or float, not {entry['dtype']!r}")
    if dtype == "float" and bits != 32:
        raise UnsupportedError(f"it asks for {bits}-bit floats, and ITC quantizes only to integers")
    return dtype == "float"


def _object(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise FormatError(f"expected an object, not {entry!r:.40}")
    return entry


def _field(entry: dict[str, Any], key: str) -> Any:
    if entry.get(key) is None:
        raise FormatError(f"it has no {key}")
    return entry[key]


def _flag(entry: dict[str, Any], key: str) -> bool:
    if (word := str(entry.get(key, False)).lower()) not in ("true", "false"):
        raise FormatError(f"{key} must be true or false, not {entry[key]!r:.40}")
    return word == "true"


def _numbers(entry: dict[str, Any], key: str) -> Array:
    try:
        array = np.array(_field(entry, key))
    except ValueError:
        raise FormatError(f"the lists of {key} differ in length") from None
    if array.dtype.kind not in "iuf" or not array.size or not np.isfinite(array).all():
        raise FormatError(f"{key} must hold finite numbers, not {entry[key]!r:.40}")
    return array.astype(F64)


def _optional_numbers(entry: dict[str, Any], key: str) -> Array:
    return np.zeros(()) if entry.get(key) is None else _numbers(entry, key)


def _number(entry: dict[str, Any], key: str) -> float:
    if (array := _numbers(entry, key)).size != 1:
        raise FormatError(f"{key} must be one number, not {array.size}")
    return array.item()


def _integer(entry: dict[str, Any], key: str, low: int, high: int = 2**31) -> int:
    number = _number(entry, key)
    if not low <= number <= high or number % 1:
        raise FormatError(f"{key} must be a whole number from {low} to {high}, not {number:g}")
    return int(number)


def _whole(array: Array, key: str) -> Array:
    if (bad := (array % 1 != 0) | (np.abs(array) > 2**32)).any():
        raise FormatError(f"{key} must be a whole number of 32 bits, not {array[bad][0]:g}")
    return array.astype(I64)
