"""Take one figure of the startup tables in this process, which must be new, and print it."""

import argparse
import io
import re
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from tools.benchmark.conversion import openvino_converted, openvino_quantized
from tools.benchmark.runtimes import load_openvino
from tools.workloads import WORKLOADS, Inputs

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_to_result(name: str, precision: str, engine: str, threads: int) -> float:
    """From a PyTorch model and its samples in memory, before the engine is imported."""
    workload = WORKLOADS[name]
    model, example = workload.model(), workload.example()
    samples = workload.calibration() if precision == "int8" else None
    start = time.perf_counter()
    if engine != "openvino":
        import itc_mlir as itc

        options = {"quantize": "w8a8", "calibration": samples} if samples else {}
        itc.compile(model, example, threads=threads, dynamic=engine != "itc", **options)(*example)
    else:
        converted = openvino_converted(model, example)
        if samples:
            converted = openvino_quantized(converted, samples, workload.transformer)
        load_openvino(converted, threads)(*(tensor.numpy() for tensor in example))
    return time.perf_counter() - start


def _mlp() -> tuple[nn.Module, Inputs]:
    layers = (nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()) for _ in range(15))
    return nn.Sequential(*layers), (torch.randn(1, 4096),)


def _cnn() -> tuple[nn.Module, Inputs]:
    layers = (
        nn.Sequential(nn.Conv2d(1024, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU())
        for _ in range(27)
    )
    return nn.Sequential(*layers), (torch.randn(1, 1024, 7, 7),)


def _transformer() -> tuple[nn.Module, Inputs]:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.BertConfig(num_hidden_layers=17, **sizes)
    return transformers.BertModel(config), (torch.randint(config.vocab_size, (1, 16)),)


GIGABYTE_MODELS = {"mlp": _mlp, "cnn": _cnn, "transformer": _transformer}
"""Each has 1 GB of weights."""


def gigabytes_to_compile(name: str, threads: int) -> float:
    """What compiling adds to the peak of the resident memory."""
    model, example = GIGABYTE_MODELS[name]()
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to the present size.
    before = _peak_bytes()
    import itc_mlir as itc

    itc.compile(model.eval(), example, threads=threads)(*example)
    return (_peak_bytes() - before) / 1e9


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds_to_token(threads: int) -> float:
    """From the moment at which `itc generate` has loaded the checkpoint and its tokenizer."""
    from itc_mlir.cli.main import main
    from itc_mlir.importers.torch import loading

    loaded = list[float]()

    def noting_its_end(load: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **named: (load(*args, **named), loaded.append(time.perf_counter()))[0]

    loading.hub_model = noting_its_end(loading.hub_model)
    loading.hub_tokenizer = noting_its_end(loading.hub_tokenizer)
    command = f"generate hf:{LANGUAGE_MODEL} --prompt Hello --max-new-tokens 1 --threads {threads}"
    with redirect_stdout(io.StringIO()):
        if status := main(command.split()):
            raise SystemExit(status)
    return time.perf_counter() - loaded[-1]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.first_result", description=__doc__)
    parser.add_argument("-t", "--threads", type=int, default=2)
    figures = parser.add_subparsers(required=True)

    def figure(word: str, measure: Callable[..., float], **choices: Any) -> None:
        subparser = figures.add_parser(word, help=measure.__doc__)
        subparser.set_defaults(measure=measure)
        for argument, allowed in choices.items():
            subparser.add_argument(argument, choices=allowed)

    engines, precisions = ("itc", "itc-dynamic", "openvino"), ("fp32", "int8")
    figure("compile", seconds_to_result, name=WORKLOADS, precision=precisions, engine=engines)
    figure("memory", gigabytes_to_compile, name=GIGABYTE_MODELS)
    figure("generate", seconds_to_token)
    options = vars(parser.parse_args())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options["threads"])
    print(options.pop("measure")(**options))


if __name__ == "__main__":
    main()
