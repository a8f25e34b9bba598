"""Tiny checkpoints with a tokenizer of bytes, which takes any text."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{% for turn in messages %}{% if turn.content == 'refuse' %}{{ raise_exception('No.') }}"
    "{% endif %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}assistant: "
)
TEXTS = ["A text.", "", "Ça coûte 5 € 🙂", " spaces  ", "long " * 40, "x"]
_SPECIAL = ["<pad>", "<s>", "</s>"]
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 1, "vocab_size": 259, "initializer_range": 0.5}


def _tokenizer(**options):
    entries = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytes_ = Tokenizer(models.BPE({entry: n for n, entry in enumerate(entries)}, []))
    bytes_.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytes_.decoder = decoders.ByteLevel()
    bytes_.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 1), ("</s>", 2)]
    )
    special = dict(zip(["pad_token", "bos_token", "eos_token"], _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytes_, **special, **options)


def checkpoint(task, folder):
    """It is saved in the folder, and given as its own library loads it."""
    torch.manual_seed(0)
    if task == "generate":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES)).eval()
        model.save_pretrained(folder)
        (tokenizer := _tokenizer(chat_template=TEMPLATE)).save_pretrained(folder)
        return model, tokenizer
    config = transformers.BertConfig(**_SIZES, max_position_embeddings=64, num_labels=1)
    kind = transformers.BertModel if task == "embed" else transformers.BertForSequenceClassification
    kind(config).save_pretrained(folder)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    _tokenizer(model_max_length=64, model_input_names=names).save_pretrained(folder)
    if task == "rerank":
        return CrossEncoder(str(folder), device="cpu")
    model = SentenceTransformer(str(folder), device="cpu", prompts={"query": "query: "})
    model.save(str(folder))
    return model


def greedy_chat(model, tokenizer, messages, count):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
