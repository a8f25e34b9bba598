"""Embed every text file of a folder, in batches, with one compile for all their shapes.

python -m examples.embed_folder FOLDER -o embeddings.npz [--scheduler tcp://host:8786]
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import itc_mlir as itc
from itc_mlir.support.files import replacing

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256
Batch = tuple[np.ndarray, np.ndarray]


class Embedder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def embed(batch: Batch, fast: itc.CompiledModel) -> np.ndarray:
    return fast(*batch)


def embed_all(
    fast: itc.CompiledModel, batches: Sequence[Batch], scheduler: str | None
) -> Iterable[np.ndarray]:
    if scheduler is None:
        return [embed(batch, fast) for batch in batches]
    from distributed import Client

    with Client(scheduler) as client:
        # The model is pickled once for each worker, and not once for each batch.
        shared = client.scatter(fast, broadcast=True, hash=False)
        return client.gather(client.map(embed, batches, fast=shared))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.embed_folder", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", required=True, help="a .npz of `files` and `embeddings`")
    parser.add_argument("--model", default=MODEL, help="an encoder of transformers, or its folder")
    parser.add_argument("--batch", type=int, default=16, choices=range(1, 1025), metavar="N")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    options = parser.parse_args(arguments)

    files = sorted(
        p for p in options.folder.rglob("*") if p.suffix.lower() == ".txt" and p.is_file()
    )
    if not files:
        sys.exit(f"error: there is no .txt file in {options.folder}")
    texts = [_text(path) for path in files]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # Texts of like length share a batch, so that little of it is padding.
    order = np.argsort([len(text) for text in texts], kind="stable")
    batches = []
    for first in range(0, len(order), options.batch):
        chosen = [texts[number] for number in order[first : first + options.batch]]
        encoded = tokenizer(
            chosen, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="np"
        )
        batches.append((encoded["input_ids"], encoded["attention_mask"]))

    model = Embedder(transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32))
    axes = {0: "batch", 1: "tokens"}
    fast = itc.compile(model.eval(), batches[-1], dynamic={"ids": axes, "mask": axes})
    embeddings = np.concatenate(list(embed_all(fast, batches, options.scheduler)))[order.argsort()]
    names = [str(path.relative_to(options.folder)) for path in files]
    with replacing(options.output) as temporary, temporary.open("wb") as file:
        np.savez(file, files=names, embeddings=embeddings)
    print(f"wrote {len(names)} embeddings to {options.output}")


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8: {error}")


if __name__ == "__main__":
    try:
        main()
    except (itc.ItcError, OSError) as error:
        sys.exit(f"error: {error}")
