"""Renders a checkpoint's chat template in jinja2's sandbox, with the helpers that templates use."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from itc_mlir.support.errors import InputError


class _GenerationTag(Extension):
    """It marks an answer for training, and leaves the text as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return sandbox.from_string(source, helpers)


def render(source: str, messages: Sequence[Mapping[str, Any]], tokens: Mapping[str, Any]) -> str:
    """The text that the next answer follows. `tokens` are the special ones, such as `bos_token`."""
    try:
        return _compiled(source).render(
            tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
    except Exception as error:  # A template can raise whatever its expressions do.
        raise InputError(f"the chat template refuses these messages: {error}") from error
