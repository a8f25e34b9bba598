"""Time each kernel of a model, and set it against this machine's peaks."""

import argparse

from itc_mlir.cli.options import add_compile_arguments, add_model_arguments, seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=1.0, help="how long to time the model")
    parser.add_argument("--json", metavar="FILE", help="also write the profile as JSON")
    parser.add_argument("--trace", metavar="FILE", help="also write a trace that Perfetto opens")
    parser.add_argument(
        "--show", metavar="KERNEL", help="print this kernel's IR, LLVM IR and assembly instead"
    )


def run(options: argparse.Namespace) -> None:
    from itc_mlir.analysis.listing import kernel_listing
    from itc_mlir.cli.models import load_subject
    from itc_mlir.runtime.threads import thread_count
    from itc_mlir.targets import resolve_target

    subject = load_subject(options)
    if options.show is not None:
        machine = resolve_target(options.target), thread_count(options.threads)
        print(kernel_listing(subject.module(), options.show, *machine))
        return
    from itc_mlir.analysis.profiling import profile_executable

    executable = subject.compile(options).executable
    profile = profile_executable(executable, tuple(subject.input_arrays()), options.seconds)
    print(profile)
    if options.json:
        profile.save_json(options.json)
    if options.trace:
        profile.save_trace(options.trace)
