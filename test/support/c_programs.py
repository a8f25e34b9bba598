"""Running a compiled model from a C program, under qemu if it is for another CPU."""

import io
import shutil
import subprocess

import numpy as np
import pytest

from itc_mlir.support.targets import missing_features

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
    buffers, target = fast.executable.buffers_for(inputs), fast.executable.program.target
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


GUARDED = """
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include "model.h"

/* It ends where a page begins that may not be touched, and has a canary before it. */
static char *guarded(size_t size) {
    size_t span = (size + 2 * 65536) / 65536 * 65536;
    char *start = mmap(0, span + 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + span, 65536, PROT_NONE);
    memset(start, 0xAB, span);
    return start + span - size;
}

int main(void) {
    itc_model_model *model;
    int64_t sizes[%(symbols)d], bytes, shape[%(rank)d];
    int error = itc_model_create(2, &model);
    while (!error && fread(sizes, sizeof sizes, 1, stdin) && fread(&bytes, 8, 1, stdin)) {
        char *input = guarded(bytes);
        fread(input, 1, bytes, stdin);
        int refused = itc_model_output_shapes(%(sizes)s, shape);
        bytes = refused ? 0 : sizeof(float);
        for (int axis = 0; axis < %(rank)d && !refused; axis++) bytes *= shape[axis];
        char *output = guarded(bytes);
        error = itc_model_run(model, %(sizes)s, (void *)input, (void *)output);
        for (int n = 1; n < 4096; n++) if (output[-n] != (char)0xAB) return 99;
        fwrite(shape, sizeof shape, 1, stdout);
        fwrite(output, 1, bytes, stdout);
    }
    if (error) fputs(itc_model_error_message(error), stderr);
    itc_model_destroy(model);
    return error;
}
"""


def run_varying_from_c(fast, calls, folder):
    """For a model from one tensor to one of floats. Each call is its sizes and its input."""
    fast.save(folder / "model.o")
    program = fast.executable.program
    symbols, rank = len(program.axes.example), len(program.outputs[0].shape)
    sizes = ", ".join(f"sizes[{n}]" for n in range(symbols))
    compiler, emulator = ["cc"], []
    if program.target.architecture in missing_features(program.target):
        compiler, emulator = ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64", "-cpu", "max"]
    source = GUARDED % {"symbols": symbols, "rank": rank, "sizes": sizes}
    given = b"".join(np.int64([*sizes, x.nbytes]).tobytes() + x.tobytes() for sizes, x in calls)
    command = [*emulator, build(folder, source, "model.o", compiler=compiler)]
    run = subprocess.run(command, input=given, capture_output=True)
    if run.returncode:
        raise RuntimeError(f"exit status {run.returncode}: {run.stderr.decode()}")
    stream = io.BytesIO(run.stdout)
    shapes = (np.frombuffer(stream.read(8 * rank), np.int64) for _ in calls)
    return [np.frombuffer(stream.read(4 * s.prod()), np.float32).reshape(s) for s in shapes]
