"""The `itc` command."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from itc_mlir.cli.commands import COMMANDS
from itc_mlir.cli.messages import shorten_warnings
from itc_mlir.cli.options import MODEL_HELP
from itc_mlir.errors import ItcError


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    shorten_warnings()
    try:
        options.run(options)
        sys.stdout.flush()
    except ItcError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except MemoryError:
        return _fail("out of memory")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return _fail(
            f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        )
    return 0


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "itc", description="Compile PyTorch models to MLIR and to native code.", epilog=MODEL_HELP
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


if __name__ == "__main__":
    sys.exit(main())
