"""Links object code into this process."""

from collections.abc import Iterable

import llvmlite.binding as llvm

from itc_mlir.runtime.memory import require_executable_memory
from itc_mlir.support.errors import ExecutionError


class LinkedCode:
    """Its functions can be called for as long as it lives."""

    def __init__(self, objects: Iterable[bytes], functions: Iterable[str]) -> None:
        require_executable_memory()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for name in functions:
            builder.export_symbol(name)
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            self._linked = builder.link(self._jit, "model")
        except RuntimeError as error:
            raise ExecutionError(f"cannot link the model's machine code: {error}") from error

    def address_of(self, function: str) -> int:
        return self._linked[function]

    def __del__(self) -> None:
        # The linked code must go before the JIT that holds it.
        if hasattr(self, "_linked"):
            self._linked.close()
