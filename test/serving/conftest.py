import pytest
from support.pipelines import checkpoint

from itc_mlir.cli.main import main


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="session")
def originals(folder):
    """By task. Each is also compiled, to the file of that name in the folder."""
    found = {task: checkpoint(task, folder / task) for task in ("embed", "rerank", "generate")}
    for task in found:
        command = ["compile", f"hf:{folder / task}", "--task", task, "-o", f"{folder / task}.itc"]
        assert main(command) == 0
    return found
