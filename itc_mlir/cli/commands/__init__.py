"""The subcommands of `itc`. Each imports what it needs as it runs, so that `--help` is quick."""

from itc_mlir.cli.commands import (
    bench,
    compare,
    compile_,
    export,
    generate,
    import_,
    perplexity,
    profile,
    run,
    serve,
    tune,
)

COMMANDS = {
    "import": import_,
    "compile": compile_,
    "run": run,
    "bench": bench,
    "export": export,
    "generate": generate,
    "perplexity": perplexity,
    "serve": serve,
    "profile": profile,
    "compare": compare,
    "tune": tune,
}
