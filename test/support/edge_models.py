"""Small models for the hand-off to edge toolchains, each with calibration data."""

import json
from functools import cache

import torch
import transformers
from torch import nn

import itc_mlir as itc

PLAIN = {"equalize": False}


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.act = nn.ReLU()
        self.norm.running_var.uniform_(0.2, 3)

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act, self.pool = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
        self.blocks = nn.Sequential(Block(16), Block(16))
        self.fc = nn.Linear(16, 10)

    def forward(self, image):
        return self.fc(self.blocks(self.pool(self.act(self.stem(image)))).mean((2, 3)))


class Logits(nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.model, self.lm_head = llama.model, llama.lm_head

    def forward(self, ids):
        return self.lm_head(self.model(ids, use_cache=False).last_hidden_state)


@cache
def model_and_data(name):
    torch.manual_seed(0)
    if name == "cnn":
        spread = torch.tensor([0.2, 1, 5]).reshape(3, 1, 1)
        return Cnn().eval(), [(torch.randn(2, 3, 12, 12) * spread,) for _ in range(8)]
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    model = Logits(transformers.LlamaForCausalLM(config)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data.uniform_(0.5, 1.5)
    return model, [(torch.randint(96, (1, 12)),) for _ in range(8)]


@cache
def _imported(name):
    model, data = model_and_data(name)
    return itc.import_torch(model, data[0])


def float_module(name):
    return _imported(name).clone()


def quantized_module(name, preset="w8a8", *rules):
    return _quantized(name, preset, json.dumps(rules)).clone()


@cache
def _quantized(name, preset, rules):
    module = float_module(name)
    itc.quantize(module, itc.Recipe(preset, json.loads(rules)), _calibration(name))
    return module


@cache
def _calibration(name):
    return itc.calibrate(_imported(name), model_and_data(name)[1])


def example(name):
    return model_and_data(name)[1][0]


def eager(name):
    with torch.no_grad():
        return model_and_data(name)[0](*example(name)).numpy()


def result_of(module, name):
    return itc.interpret(module, *example(name))[0]
