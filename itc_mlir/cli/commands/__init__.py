"""The subcommands of `itc`. Each imports what it needs as it runs, so that `--help` is quick."""

from itc_mlir.cli.commands import (
    bench,
    compile_,
    export,
    generate,
    import_,
    perplexity,
    profile,
    run,
)

COMMANDS = {
    "import": import_,
    "compile": compile_,
    "run": run,
    "bench": bench,
    "export": export,
    "generate": generate,
    "perplexity": perplexity,
    "profile": profile,
}
