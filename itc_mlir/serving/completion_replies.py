"""The JSON of a completion, whole or in the chunks of a stream."""

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer

from itc_mlir.runtime.llm.sampling import Token
from itc_mlir.runtime.pipelines.answers import text_after_others
from itc_mlir.runtime.pipelines.chat import Piece

_Json = dict[str, Any]


class Replies:
    def __init__(self, name: str, tokenizer: Tokenizer, is_chat: bool, is_streamed: bool) -> None:
        self._tokenizer, self._is_chat, self._is_streamed = tokenizer, is_chat, is_streamed
        kind = "chat.completion" + ".chunk" * is_streamed if is_chat else "text_completion"
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "model": name}
        self._head |= {"created": int(time.time())}
        self.prompt_tokens = self._new_tokens = self._characters = 0

    def of(self, pieces: Sequence[Piece]) -> _Json:
        """For the pieces that follow those of the last call."""
        text = "".join(piece.text for piece in pieces)
        choice: _Json = {"index": 0, "finish_reason": pieces[-1].ending, "text": text}
        if self._is_chat:
            role = {} if self._new_tokens else {"role": "assistant"}
            choice["delta" if self._is_streamed else "message"] = role | {
                "content": choice.pop("text")
            }
        choice["logprobs"] = self._logprobs(pieces)
        self._new_tokens += sum(piece.token is not None for piece in pieces)
        self._characters += len(text)
        return self._head | {"choices": [choice]}

    def usage(self) -> _Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self._new_tokens}
        return self._head | {
            "choices": [],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def _logprobs(self, pieces: Sequence[Piece]) -> _Json | None:
        if not (tokens := [piece.token for piece in pieces if isinstance(piece.token, Token)]):
            return None
        if self._is_chat:
            tops = ([self._entry(*pair) for pair in token.top.items()] for token in tokens)
            pairs = zip(tokens, tops, strict=True)
            return {
                "content": [self._entry(x, x.logprob) | {"top_logprobs": top} for x, top in pairs]
            }
        starts = accumulate((len(piece.text) for piece in pieces), initial=self._characters)
        return {
            "tokens": [*map(self._text, tokens)],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{self._text(n): x for n, x in one.top.items()} for one in tokens],
            "text_offset": [*starts][: len(tokens)],
        }

    def _entry(self, token: int, logprob: float) -> _Json:
        text = self._text(token)
        # A part of a character has no text, and the tokenizer does not give its bytes.
        bytes_ = None if "\ufffd" in text else [*text.encode()]
        return {"token": text, "logprob": logprob, "bytes": bytes_}

    def _text(self, token: int) -> str:
        return text_after_others(self._tokenizer, [token], skip_special=False)
