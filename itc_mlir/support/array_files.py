"""Reading `.npy` and `.npz` files, which never hold pickles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike


def read_arrays(path: PathLike) -> dict[str, NDArray[Any]]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy and zipfile raise many kinds, and advise unpickling.
        raise FormatError(f"{path} is not a whole .npy or .npz file of numbers") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise FormatError(f"{path} does not hold NumPy arrays")
    return arrays
