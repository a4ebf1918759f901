"""Safe writing: atomic file replacement, and a cache directory that only this user can change."""

import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise an `OSError` that names `path` if `atomic_write` could not replace it."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    # Renaming would get around a file's own protection.
    if not all(os.access(each, os.W_OK) for each in (target.parent, target) if each.exists()):
        raise PermissionError(f"Cannot write {path}: it, or its directory, is read-only.")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Replace `path` only once all is written, so that a failure leaves the old file whole."""
    check_writable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".rawa-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def get_cache_directory(name: str) -> Path | None:
    """Return the directory `name` in the user's cache, and create it if necessary.

    It is None if there is no home, if it cannot be made, or if someone else could write to it:
    what is kept there is trusted, and some of it is machine code.
    """
    try:
        root = user_cache_path("rawa-accel")
        if not root.is_absolute():  # Without a home, older platformdirs leaves the "~" in.
            return None
        directory = (root / name).resolve()
        for each in reversed([directory, *directory.parents]):
            if not each.exists():
                each.mkdir(0o700, exist_ok=True)
            # Whoever can write to a parent can swap this one, unless that one is sticky.
            if not is_protected(each, allow_sticky=each != directory):
                return None
    except (OSError, RuntimeError):  # RuntimeError means that there is no home.
        return None
    return directory if directory.is_dir() else None


def is_protected(path: Path, allow_sticky: bool = False) -> bool:
    """Return whether only this user and root can change the file or directory `path`."""
    if sys.platform == "win32":  # The access list of the user's profile sees to it.
        return True
    status = path.stat()
    others_write = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid)
    )
    sticky = allow_sticky and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(sticky or not others_write)


def _is_personal_group(group_id: int) -> bool:
    """Return whether the group has only this user. Many systems make such a group writable."""
    import grp  # Windows has neither module.
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    # Root's group is not personal: containers often run other users in it.
    return group_id != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}
