"""The options that several commands share."""

import argparse
import math

from itc_mlir.support.extensions import load_plugin

MODEL_HELP = (
    "MODEL is a .pt2, a .onnx, a .mlir, file.py:function or hf:org/name. The function returns a "
    "model, (model, args) or (model, args, kwargs)."
)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"ITC {version('itc-mlir')} (xDSL {version('xdsl')})")
        except PackageNotFoundError:
            print(f"ITC {version('itc-mlir-runtime')} (the runtime alone)")
        parser.exit()


def add_version_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")


def add_general_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--load-plugin",
        "--load-pass-plugin",
        "--load-dialect-plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="PLUGIN",
        help="a .py file or a module that adds ops or passes",
    )
    parser.add_argument(
        "--remarks", action="store_true", help="say why an op is not fused, raised or quantized"
    )


def add_entry_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entry", metavar="NAME", help="the function of a .mlir to take as @main")


def load_plugins(options: argparse.Namespace) -> None:
    for name in options.plugins:
        load_plugin(name)


def add_model_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=MODEL_HELP)
    parser.add_argument(
        "-i",
        "--input",
        dest="inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="a .npy for the next input, or a .npz of inputs by name; by default, the example's",
    )
    add_entry_argument(parser)
    parser.add_argument(
        "--dynamic",
        action="store_true",
        default=None,
        help="let every axis of the inputs vary that the model allows",
    )
    parser.add_argument(
        "--quantize", metavar="RECIPE", help="a preset such as w8a8, or a recipe file"
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="a .npy or .npz of real inputs joined along the first axis, or a saved calibration",
    )


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, help="by default, all the CPUs that are available")
    parser.add_argument(
        "--target", help="such as avx2, or avx512,neon for several; by default, this machine"
    )


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_arguments(parser)
    parser.add_argument("--dump-dir", metavar="FOLDER", help="write each stage there as MLIR")
    parser.add_argument(
        "--no-cache",
        dest="cache",
        action="store_false",
        help="neither read nor write the disk cache",
    )
    parser.add_argument(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="do not compare with eager PyTorch, ONNX Runtime or the interpreter",
    )


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)
