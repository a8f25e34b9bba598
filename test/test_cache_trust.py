"""The disk cache is used only where nobody else can change it."""

import os
import warnings

import pytest
import torch

import itc_mlir as itc
from itc_mlir.support import permissions
from itc_mlir.support.cache import Shelf

SHELF = Shelf("things", ".txt", most_bytes=1000, most_files=1)
KEY, OTHER_KEY = "a" * 32, "b" * 32
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ITC_CACHE_DIR", str(tmp_path / "home" / "cache"))
    return tmp_path / "home" / "cache"


def write(key=KEY, text="ours"):
    SHELF.write(key, lambda path: path.write_text(text))
    SHELF.trim()


def read():
    return SHELF.read(KEY, lambda path: path.read_text())


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def assert_is_avoided(root, culprit, reason):
    before = contents(root)
    with pytest.warns(UserWarning, match=f"{culprit} {reason}") as caught:
        assert read() is None
        write(OTHER_KEY)
    assert len(caught) == 1 and contents(root) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("umask", [0o000, 0o002, 0o022, 0o077])
def test_what_itc_made_is_trusted_under_any_umask(root, umask):
    previous = os.umask(umask)
    try:
        write()
        assert read() == "ours"
    finally:
        os.umask(previous)


@pytest.mark.parametrize(
    ("place", "mode"),
    [
        (".", 0o777),
        (".", 0o1777),
        (".", 0o770),
        ("things", 0o707),
        ("things", 0o770),
        ("..", 0o777),
    ],
)
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(root, place, mode):
    write()
    (culprit := (root / place).resolve()).chmod(mode)
    assert_is_avoided(root, culprit, "can be written by others")


@needs_root
@pytest.mark.parametrize("place", [".", "things", ".."])
def test_another_users_folder_is_neither_read_nor_written(root, place):
    write()
    os.chown(culprit := (root / place).resolve(), 4242, -1)
    assert_is_avoided(root, culprit, "belongs to another user")


@pytest.mark.filterwarnings("error")
def test_a_sticky_ancestor_is_safe(root):
    root.parent.mkdir()
    root.parent.chmod(0o1777)
    write()
    assert read() == "ours"


def test_an_ancestor_may_be_open_only_to_the_users_own_group(root, monkeypatch):
    write()
    root.parent.chmod(0o775)
    monkeypatch.setattr(permissions, "_own_group", lambda user: root.parent.stat().st_gid)
    assert read() == "ours"
    monkeypatch.setattr(permissions, "_own_group", lambda user: None)
    assert_is_avoided(root, root.parent, "can be written by others")


def test_a_link_is_judged_by_where_it_leads(root, tmp_path):
    write()
    root.rename(tmp_path / "elsewhere")
    root.symlink_to(tmp_path / "elsewhere")
    assert read() == "ours"
    root.chmod(0o777)
    assert_is_avoided(root, tmp_path / "elsewhere", "can be written by others")


@pytest.mark.parametrize("fault", ["mode", "link", pytest.param("owner", marks=needs_root)])
def test_an_entry_that_others_can_change_is_replaced(root, tmp_path, fault):
    write()
    (entry,), bystander = (root / "things").iterdir(), tmp_path / "bystander"
    bystander.write_text("theirs")
    {
        "mode": lambda: entry.chmod(0o666),
        "link": lambda: (entry.unlink(), entry.symlink_to(bystander)),
        "owner": lambda: os.chown(entry, 4242, -1),
    }[fault]()
    assert read() is None
    write(text="new")
    assert (read(), bystander.read_text()) == ("new", "theirs")


@pytest.mark.parametrize("search", [False, True])
def test_a_compile_does_without_an_open_cache_and_says_so_once(root, search):
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(3, 8)
    itc.compile(model, (x,), search=search)
    for folder in root, *filter(os.path.isdir, root.iterdir()):
        folder.chmod(0o777)
    before = contents(root)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(itc.compile(model, (x,), search=search)(x), model(x))
    assert sum("disk cache" in str(one.message) for one in caught) == 1
    # Reading an entry would have marked it as used.
    assert contents(root) == before
