"""Whether anyone but this user and the administrator can change a file or a folder."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path


def exposure(path: Path) -> str | None:
    """How others can change it, if they can. A link could lead anywhere."""
    status = path.lstat()
    if _is_foreign(status):
        return "belongs to another user"
    return "can be written by others" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def exposure_of_ancestor(folder: Path) -> str | None:
    """How others can replace a folder of this user's that lies in it, if they can."""
    status = folder.lstat()
    is_sticky = status.st_mode & stat.S_ISVTX
    # Systems with the umask 002 give each user a group of their own.
    is_shared = status.st_mode & stat.S_IWOTH or status.st_gid != _own_group(os.geteuid())
    return exposure(folder) if _is_foreign(status) or (is_shared and not is_sticky) else None


def _is_foreign(status: os.stat_result) -> bool:
    """In a user namespace, the administrator's files have whichever number `/` has."""
    return status.st_uid not in (os.geteuid(), 0) and status.st_uid != os.stat("/").st_uid


@cache
def _own_group(user: int) -> int | None:
    with suppress(KeyError):
        account = pwd.getpwuid(user)
        group = grp.getgrgid(account.pw_gid)
        if group.gr_name == account.pw_name and {*group.gr_mem} <= {account.pw_name}:
            return group.gr_gid
    return None
