"""Time each kernel of a model, and set it against this machine's peaks."""

import argparse
from typing import TYPE_CHECKING

from itc_mlir.cli.options import add_compile_arguments, add_model_arguments, seconds
from itc_mlir.support.errors import InputError

if TYPE_CHECKING:
    from itc_mlir.analysis.profiling.profiles import Profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)
    add_compile_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=1.0, help="how long to time the model")
    parser.add_argument("--json", metavar="FILE", help="also write the profile as JSON")
    parser.add_argument("--trace", metavar="FILE", help="also write a trace that Perfetto opens")
    parser.add_argument(
        "--show", metavar="KERNEL", help="print this kernel's IR, LLVM IR and assembly instead"
    )
    parser.add_argument(
        "--from-qnn",
        metavar="FILE",
        help="show the text or CSV of qnn-profile-viewer instead; MODEL then only gives names",
    )


def run(options: argparse.Namespace) -> None:
    if options.from_qnn is None and options.model is None:
        raise InputError("give a MODEL, or a device's profile with --from-qnn")
    if options.from_qnn is not None and options.show is not None:
        raise InputError("--show prints ITC's own kernels, so it has no use with --from-qnn")
    if options.show is not None:
        print(_listing(options))
        return
    profile = _measured(options) if options.from_qnn is None else _from_qnn(options)
    print(profile)
    if options.json:
        profile.save_json(options.json)
    if options.trace:
        profile.save_trace(options.trace)


def _listing(options: argparse.Namespace) -> str:
    from itc_mlir.analysis.profiling.listing import kernel_listing
    from itc_mlir.cli.models import load_subject
    from itc_mlir.dialects.module import multiplies_bf16
    from itc_mlir.runtime.threads import thread_count
    from itc_mlir.support.targets import resolve_target

    module = load_subject(options).module(options)
    machine = resolve_target(options.target, multiplies_bf16(module)), thread_count(options.threads)
    return kernel_listing(module, options.show, *machine)


def _measured(options: argparse.Namespace) -> "Profile":
    from itc_mlir.analysis.profiling.entry import profile_executable
    from itc_mlir.cli.models import load_subject

    subject = load_subject(options)
    executable = subject.compile(options).executable
    return profile_executable(executable, tuple(subject.input_arrays()), options.seconds)


def _from_qnn(options: argparse.Namespace) -> "Profile":
    from itc_mlir.analysis.profiling.qnn import qnn_profile
    from itc_mlir.cli.models import load_subject

    module = None if options.model is None else load_subject(options).module(options)
    return qnn_profile(options.from_qnn, module)
