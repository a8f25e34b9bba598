"""The subcommands of `itc`. Each imports what it needs as it runs, so that `--help` is quick."""

from itc_mlir.cli.commands import bench, export, import_, run

COMMANDS = {"import": import_, "run": run, "bench": bench, "export": export}
