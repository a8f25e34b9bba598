"""Write a model in a format that other tools read."""

import argparse

import itc_mlir as itc
from itc_mlir.cli.options import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--format",
        default="linalg",
        help="linalg, the default, is one self-contained file of upstream MLIR dialects; onnx is "
        "float or quantized; aimet is float ONNX with a .encodings file beside it",
    )
    parser.add_argument("--opset", type=int, help="of onnx and aimet; by default, 21")
    parser.add_argument(
        "--encodings-version", help="of aimet: 0.6.1, 1.0.0 (the default), 2.0.0 or torch"
    )
    parser.add_argument("--encodings", metavar="FILE", help="quantize with AIMET's encodings")
    parser.add_argument("--ranges", metavar="FILE", help="override ranges, as in act_dict.json")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    module = load_subject(options).module()
    if options.encodings is not None:
        itc.apply_encodings(module, options.encodings)
    if options.ranges is not None:
        print(itc.override_ranges(module, options.ranges))
    settings = {"opset": options.opset, "version": options.encodings_version}
    itc.export(module, options.output, options.format, **settings)
