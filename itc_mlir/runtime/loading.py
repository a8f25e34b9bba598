"""`itc_mlir.runtime.load`."""

from pkgutil import resolve_name
from typing import Any

from itc_mlir.runtime.artifact import Artifact, read_artifact
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike

KINDS = {
    "model": "itc_mlir.runtime.model:LoadedModel",
    "model with state": "itc_mlir.runtime.state:LoadedModelWithState",
    "language model": "itc_mlir.runtime.llm.generation:load_language_model",
    "paged language model": "itc_mlir.runtime.llm.generation:load_language_model",
    "configured language model": "itc_mlir.runtime.llm.generation:load_language_model",
    "embedding pipeline": "itc_mlir.runtime.pipelines.encoders:Embedder.load",
    "reranking pipeline": "itc_mlir.runtime.pipelines.encoders:Reranker.load",
    "generation pipeline": "itc_mlir.runtime.pipelines.chat:ChatModel.load",
}
"""For each kind of artifact, what makes the loaded object from an `Artifact`.

It raises KeyError, TypeError or ValueError if the programs or the metadata are not its own.
"""


def load(
    path: PathLike, *, threads: int | None = None, target: str | None = None, mapped: bool = False
) -> Any:
    """Load what `save` wrote. The file holds machine code, so it is as trusted as a library.

    `threads` defaults to the number that it was compiled for, or to this machine's if that is
    lower. `target` defaults to the best of the file's targets that this CPU runs.

    The weights are read into private memory, so the model no longer depends on the file. Processes
    that load it `mapped` share them instead, and the file must then not be written into.
    """
    artifact = read_artifact(path, threads, target, mapped=mapped)
    loaded = loaded_object(artifact, path)
    for executable in artifact.executables.values():
        executable.link()
    return loaded


def loaded_object(artifact: Artifact, path: PathLike) -> Any:
    if artifact.kind not in KINDS:
        raise FormatError(f"{path} holds a {artifact.kind!r}, which this ITC cannot load")
    try:
        return resolve_name(KINDS[artifact.kind])(artifact)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path} is corrupt: {error}") from error
