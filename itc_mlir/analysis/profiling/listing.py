"""One kernel's code, at each level."""

from difflib import get_close_matches

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.backends.llvm.assembly import LlvmModule, assembly
from itc_mlir.compiler.driver import optimize
from itc_mlir.dialects.module import main_function
from itc_mlir.errors import InputError
from itc_mlir.lowering.kernels import lower_to_kernels
from itc_mlir.targets import Target


def kernel_listing(module: ModuleOp, name: str, target: Target, threads: int) -> str:
    """The IR, LLVM IR and assembly of the kernel that a profile calls `name`. Consumes `module`."""
    optimize(module)
    lower_to_kernels(module, target, threads)
    main = main_function(module)
    kernels = {
        op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp) and op is not main
    }
    if name not in kernels:
        nearest = get_close_matches(name, kernels, n=1, cutoff=0)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"the model has no kernel {name!r}{hint}")
    code = LlvmModule(target)
    code.add_kernel(kernels[name])
    text = code.kernels_text()
    forms = {"IR": kernels[name], "LLVM IR": text, "assembly": assembly(text, target)}
    return "\n\n".join(f"==== {name}: {form} ====\n{body}" for form, body in forms.items())
