"""Holds an answer to a JSON schema, with llguidance."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from itc_mlir.runtime.llm.cache import Ids
from itc_mlir.runtime.pipelines.chat import ChatModel
from itc_mlir.serving.protocol import Refused


class Grammars:
    def __init__(self, model: ChatModel) -> None:
        self._model = model

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        model = self._model
        if not model.facts.stop_tokens:
            raise Refused("the model has no stop token to end its JSON with", "response_format")
        return LLTokenizer(model.tokenizer.to_str(), model.vocabulary, model.facts.stop_tokens[0])

    def allowed_tokens(self, schema: dict[str, Any], start: int) -> Callable[[Ids], Any]:
        """For an answer that follows `start` tokens."""
        try:
            # With free whitespace, a small model may write nothing else.
            layout: Any = {"whitespace_pattern": " ?"}
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=layout)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        except ValueError as error:
            raise Refused(
                f"response_format cannot be followed: {error}", "response_format"
            ) from error

        def allowed(ids: Ids) -> Any:
            if len(ids) > start:
                matcher.consume_token(int(ids[-1]))
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0]
                raise Refused(f"response_format cannot be followed: {reason}", "response_format")
            return np.unpackbits(bits, count=self._model.vocabulary, bitorder="little").view(bool)

        return allowed
