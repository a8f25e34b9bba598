"""The `itc` command."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from itc_mlir.cli.commands import COMMANDS
from itc_mlir.cli.messages import described, not_installed, shorten_warnings, unexpected
from itc_mlir.cli.options import (
    MODEL_HELP,
    add_general_arguments,
    add_version_argument,
    load_plugins,
)
from itc_mlir.support.errors import ItcError
from itc_mlir.support.remarking import remarks


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    shorten_warnings()
    try:
        load_plugins(options)
        with _printing_remarks() if options.remarks else nullcontext():
            options.run(options)
        sys.stdout.flush()
    except ItcError as error:
        return _fail(described(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except ModuleNotFoundError as error:
        return _fail(not_installed(error))
    except MemoryError:
        return _fail("out of memory")
    except Exception as error:
        return _fail(unexpected(error))
    return 0


@contextmanager
def _printing_remarks() -> Iterator[None]:
    with remarks() as collected:
        try:
            yield
        finally:
            for remark in collected:
                print(remark, file=sys.stderr)


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "itc", description="Compile PyTorch models to MLIR and to native code.", epilog=MODEL_HELP
    )
    add_version_argument(parser)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        add_general_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


if __name__ == "__main__":
    sys.exit(main())
