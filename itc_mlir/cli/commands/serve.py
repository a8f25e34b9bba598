"""Serve pipelines over HTTP, with OpenAI's API."""

import argparse
import gc
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Any

import itc_mlir as itc
from itc_mlir.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models", nargs="+", metavar="MODEL", help="a saved .itc pipeline, hf:org/name or hf:FOLDER"
    )
    add("--host", default="127.0.0.1", help="another address needs a key, or --no-api-key")
    add("--port", type=int, default=8000, help="0 takes a free one (8000)")
    add("--api-key", default=os.environ.get("ITC_API_KEY"), help="by default, $ITC_API_KEY")
    add("--no-api-key", action="store_true", help="serve anyone who can reach the address")
    add("--threads", type=int, help="by default, as many as each model was compiled for")
    add("--quantize", metavar="RECIPE", help="for the hf: models, a preset such as w8a8-dynamic")
    add(
        "--cache-bytes", type=int, metavar="N", help="each language model's key-value cache (1 GiB)"
    )


def run(options: argparse.Namespace) -> None:
    import uvicorn

    from itc_mlir.serving.app import create_app

    names = [_name_of(given) for given in options.models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two models would be named {repeated[0]!r}")
    if options.quantize and not any(given.startswith("hf:") for given in options.models):
        raise InputError("--quantize is for hf: models, and these are compiled already")
    with _bound(options) as listener:
        models = {name: _loaded(x, options) for name, x in zip(names, options.models, strict=True)}
        config = uvicorn.Config(
            create_app(models, options.api_key or None), log_level="warning", access_log=False
        )
        gc.collect()
        gc.freeze()  # A full collection would stall every request for a tenth of a second.
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"itc: serving {', '.join(names)} at {address}", file=sys.stderr, flush=True)
        uvicorn.Server(config).run([listener])


def _name_of(given: str) -> str:
    return given.removeprefix("hf:") if given.startswith("hf:") else Path(given).stem


def _bound(options: argparse.Namespace) -> socket.socket:
    """Before the wait for the models, so that a wrong address is refused at once."""
    if not 0 <= options.port < 1 << 16:
        raise InputError(f"--port must be 0 to 65535, not {options.port}")
    try:
        *kind, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[
            0
        ]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or options.api_key or options.no_api_key):
            raise InputError(
                f"other machines could reach {options.host}\n"
                "hint: set ITC_API_KEY, or add --no-api-key if the network is trusted"
            )
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host}:{options.port}: {error}") from error
    return listener


def _loaded(given: str, options: argparse.Namespace) -> Any:
    from itc_mlir.runtime import load

    if given.startswith("hf:"):
        from itc_mlir.importers.torch.loading import hub_task

        task = hub_task(given.removeprefix("hf:"))
        model = itc.compile_pipeline(given, task, options.quantize, threads=options.threads)
    else:
        model = load(given, threads=options.threads)
    if options.cache_bytes is not None and hasattr(model, "cache_bytes"):
        model.cache_bytes = options.cache_bytes
    return model
