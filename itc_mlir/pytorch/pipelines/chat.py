"""Compiles a causal language model into a pipeline that chats."""

from collections.abc import Mapping, Sequence
from typing import Any

from itc_mlir.importers.torch.loading import hub_model, hub_tokenizer
from itc_mlir.pytorch.llm import compile_llm
from itc_mlir.pytorch.pipelines.tokenizing import TRIALS, plain_tokenizer, require_same_tokens
from itc_mlir.runtime.llm.generation import LanguageModel
from itc_mlir.runtime.pipelines.chat import ChatModel, SavedChat
from itc_mlir.support.errors import InputError

_DEFAULT_LENGTH = 2048


def compile_chat(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str] | None,
    max_length: int | None,
    settings: Mapping[str, Any],
) -> ChatModel:
    model = hub_model(model, dtype="auto") if isinstance(model, str) else model
    if not (tokenizer := getattr(model, "name_or_path", "") if tokenizer is None else tokenizer):
        raise InputError("the model does not name its checkpoint: give its tokenizer")
    tokenizer = hub_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    plain_tokenizer(tokenizer)  # It is refused before the wait, if it is to be.
    data = None if texts is None else [tokenizer(text).input_ids for text in texts]
    llm = compile_llm(model, max_length=max_length or _DEFAULT_LENGTH, calibration=data, **settings)
    return with_tokenizer(llm, tokenizer)


def with_tokenizer(llm: LanguageModel, tokenizer: Any) -> ChatModel:
    saved = SavedChat(
        tokenizer=plain_tokenizer(tokenizer).to_str(),
        template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens=tokenizer.special_tokens_map,
        facts=llm.facts,
    )
    chat = ChatModel(llm.programs, saved)
    for text in TRIALS:
        require_same_tokens(chat.text_ids(text), tokenizer(text).input_ids, text)
        if text and chat.has_template:
            turns = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=False
            )
            require_same_tokens(chat.chat_ids(turns), ids, turns)
    return chat
