import pytest
from support.onnx_models import reseed


@pytest.fixture(autouse=True)
def _seeded():
    reseed()
