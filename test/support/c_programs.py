"""Running a compiled model from a C program, under qemu if it is for another CPU."""

import shutil
import subprocess

import numpy as np
import pytest

from itc_mlir.targets import missing_features

needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, ("qemu-aarch64", "qemu-x86_64", "aarch64-linux-gnu-gcc"))),
    reason="qemu-user or gcc-aarch64-linux-gnu is missing",
)

PIPE = """
#include <stdio.h>
#include "model.h"
static size_t sizes[] = {%(sizes)s};
static _Alignas(8) char tensors[%(count)d][%(largest)d];
int main(void) {
    for (int n = 0; n < %(inputs)d; n++) fread(tensors[n], 1, sizes[n], stdin);
    itc_model_model *model;
    int error = itc_model_create(2, &model);
    if (!error) error = itc_model_run(model%(arguments)s);
    itc_model_destroy(model);
    if (error) fputs(itc_model_error_message(error), stderr);
    for (int n = %(inputs)d; n < %(count)d; n++) fwrite(tensors[n], 1, sizes[n], stdout);
    return error;
}
"""


def build(folder, source, *objects, compiler=("cc",)):
    (folder / "main.c").write_text(source)
    command = [*compiler, "main.c", *objects, "-pthread", "-lm", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "main"


def run_from_c(fast, inputs, folder, cpu=None):
    """Give the outputs, or raise RuntimeError with the model's message. `cpu` is qemu's."""
    fast.save(folder / "model.o")
    buffers, target = fast.executable.buffers_for(inputs)[0], fast.executable.program.target
    sizes = [buffer.nbytes for buffer in buffers]
    source = PIPE % {
        "sizes": ", ".join(map(str, sizes)),
        "count": len(sizes),
        "largest": max(sizes) // 8 * 8 + 8,
        "inputs": len(inputs),
        "arguments": "".join(f", (void *)tensors[{n}]" for n in range(len(sizes))),
    }
    compiler, emulator = ["cc"], [f"qemu-{target.architecture}", "-cpu", cpu or "max"]
    if target.architecture in missing_features(target):
        compiler = [f"{target.architecture}-linux-gnu-gcc", "-static"]
    elif not cpu:
        emulator = []
    program = build(folder, source, "model.o", compiler=compiler)
    given = b"".join(buffer.tobytes() for buffer in buffers[: len(inputs)])
    run = subprocess.run([*emulator, program], input=given, capture_output=True)
    if run.returncode:
        raise RuntimeError(f"exit status {run.returncode}: {run.stderr.decode()}")
    parts = np.split(
        np.frombuffer(run.stdout, np.uint8), np.cumsum(sizes[len(inputs) : -1], 0, int)
    )
    outputs = zip(buffers[len(inputs) :], parts, strict=True)
    return tuple(data.view(like.dtype).reshape(like.shape) for like, data in outputs)
