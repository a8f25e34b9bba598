"""Fuzz one of ITC's readers. An input that fails is left in build/fuzz."""

import argparse
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["itc_mlir"]):
    from itc_mlir.support.errors import ItcError
    from tools.fuzz.readers import READERS

_TOKEN = re.compile(rb"\d+|[%@#!]?[a-zA-Z_][a-zA-Z_.]*|\s+|.", re.DOTALL)
_NUMBERS = [str(n).encode() for n in (0, 1, 2, 3, -1, 8, 16, 32, 64, 1023, 2**31, 2**63, 10**400)]
_NUMBERS += [b"1e999", b"null", b"[]", b"{}", b'""']


def _mutate(data: bytes, most_bytes: int, seed: int) -> bytes:
    """Changed bytes seldom get past a parser, so most changes are to whole tokens or lines."""
    rng = Random(seed)
    if not data or rng.random() < 0.15:
        return atheris.Mutate(data, most_bytes)
    parts = data.splitlines(keepends=True) if rng.random() < 0.15 else _TOKEN.findall(data)
    words = [at for at, part in enumerate(parts) if part.strip(b' \n(){}<>[]:,="')]
    at = rng.choice(words if words and rng.random() < 0.8 else range(len(parts)))
    alike = [part for part in parts if _kind(part) == _kind(parts[at])]
    choices = [rng.choice(alike)] * 4 + [rng.choice(parts), parts[at] * 2, b""]
    parts[at] = rng.choice(_NUMBERS if parts[at].isdigit() and rng.random() < 0.8 else choices)
    return b"".join(parts)[:most_bytes]


def _kind(token: bytes) -> object:
    return (token[:1].isalpha() or token[:1], b"." in token)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.fuzz", description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--seconds", type=int, default=60)
    options, libfuzzer_flags = parser.parse_known_args()
    reader, results = READERS[options.reader], Path("build/fuzz", options.reader)
    (corpus := results / "corpus").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for number, seed in enumerate(reader.seeds(path)):
            (corpus / f"seed-{number}").write_bytes(seed)

        def read(data: bytes) -> None:
            path.write_bytes(data)
            with suppress(ItcError):
                reader.read(path)

        limits = [f"-max_total_time={options.seconds}", "-timeout=30", "-rss_limit_mb=3000"]
        flags = [*limits, f"-artifact_prefix={results}/", *libfuzzer_flags, str(corpus)]
        atheris.Setup([sys.argv[0], *flags], read, custom_mutator=_mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
