"""What a request for a completion may ask, and the options of the model that it comes to."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from itc_mlir.runtime.pipelines.chat import ChatModel
from itc_mlir.serving.protocol import Body, Refused

_Count = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

NEUTRAL: dict[str, Any] = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "tools": []}
NEUTRAL |= {"tool_choice": "none", "modalities": ["text"]}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Schema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Completion(Body, kw_only=True):
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)

    def prompt_ids(self, model: ChatModel) -> list[int]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """How many tokens are listed beside each that is chosen. None asks for no probabilities."""
        raise NotImplementedError

    def schema(self) -> dict[str, Any] | None:
        if (form := self.response_format) is None or form.type == "text":
            return None
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            raise Refused("response_format lacks its json_schema", "response_format")
        return form.json_schema.schema

    def options(self, model: ChatModel, prompt_tokens: int) -> dict[str, Any]:
        """What the request leaves out is the checkpoint's."""
        options = {name: getattr(self, name) for name in _SAME_NAMES}
        options |= {"stop_strings": self.stop, "logprobs": self.alternatives()}
        room, own = model.max_length - prompt_tokens, model.settings
        usual = own.get("max_new_tokens") or max(0, (own.get("max_length") or 0) - prompt_tokens)
        wanted = self.max_completion_tokens or self.max_tokens or usual or room
        options["max_new_tokens"], options["goes_on"] = (
            min(wanted, room),
            isinstance(self, TextCompletion),
        )
        options["seed"] = self.seed and self.seed % 2**64
        if self.logit_bias:
            if not all(key.isdecimal() and len(key) < 10 for key in self.logit_bias):
                raise Refused("the keys of logit_bias must be token ids", "logit_bias")
            options["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()}
        return {name: value for name, value in options.items() if value is not None}


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    # Clients send these back with an earlier answer.
    annotations: Any = None
    parsed: Any = None
    refusal: None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [x.text for x in self.content]
        turn = {"role": self.role.replace("developer", "system"), "content": "\n".join(parts)}
        return turn | ({"name": self.name} if self.name else {})


class ChatCompletion(Completion, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    def prompt_ids(self, model: ChatModel) -> list[int]:
        return model.chat_ids([message.for_template() for message in self.messages])

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refused("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class TextCompletion(Completion, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)]
    logprobs: _Alternatives | None = None
    max_tokens: _Count | None = 16

    def prompt_ids(self, model: ChatModel) -> list[int]:
        return model.text_ids(
            "".join(self.prompt) if isinstance(self.prompt, list) else self.prompt
        )

    def alternatives(self) -> int | None:
        return self.logprobs
