"""One kernel's code, at each level."""

from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.stages import optimize
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.lowering.kernels.plan import Kernel
from itc_mlir.lowering.kernels.spec import KernelSpec
from itc_mlir.lowering.llvm.assembly import assembly, llvm_kernel
from itc_mlir.support.errors import InputError
from itc_mlir.support.targets import Target


def kernel_listing(module: ModuleOp, name: str, target: Target, threads: int) -> str:
    """The IR, LLVM IR and assembly of the kernel that a profile calls `name`. Consumes `module`."""
    optimize(module)
    launches = plan_kernels(module, target, threads).launches
    kernels = {each.name: each.kernel for each in launches if isinstance(each.kernel, Kernel)}
    if name not in kernels:
        nearest = get_close_matches(name, kernels, n=1, cutoff=0)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"the model has no kernel {name!r}{hint}")
    kernel = kernels[name]
    source = kernel.generate(name) if isinstance(kernel, KernelSpec) else kernel
    text = llvm_kernel(source, target).module(target)
    forms = {"IR": source, "LLVM IR": text, "assembly": assembly(text, target)}
    return "\n\n".join(f"==== {name}: {form} ====\n{body}" for form, body in forms.items())
