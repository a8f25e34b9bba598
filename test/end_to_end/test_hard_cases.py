import pytest
from support.hard_cases import CASES
from support.paths import PATHS, assert_matches_eager


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_matches_eager(name, path):
    assert_matches_eager(path, *CASES[name]())
