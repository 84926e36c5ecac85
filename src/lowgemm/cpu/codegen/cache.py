"""Compiled objects on disk. Whatever goes wrong here only costs a compile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import llvmlite

MAX_FILES = 2000  # objects average 10 KB
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("LOWGEMM_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # here, so that `make hardware` can run from a checkout without it

    return platformdirs.user_cache_path("lowgemm", appauthor=False)


@functools.cache
def _generator_digest() -> bytes:
    """Covers all that shapes the code, apart from the description of the routine itself."""
    versions = (llvmlite.__version__, sys.version, sys.platform, object.__basicsize__)
    digest = hashlib.sha256(repr(versions).encode())
    package = Path(__file__).parents[2]
    for source in sorted([*package.glob("cpu/**/*.py"), *package.glob("model/*.py")]):
        digest.update(source.read_bytes())
    return digest.digest()


def _path(description: str) -> Path:
    name = hashlib.sha256(_generator_digest() + description.encode()).hexdigest()
    return directory() / f"{name}.lowgemm"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_private(path: Path) -> bool:
    """Whether only this user can write it. Windows keeps that in ACLs, which are not read."""
    status = path.stat()
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(description: str) -> bytes | None:
    path = _path(description)
    with contextlib.suppress(OSError):
        if _is_private(path.parent) and _is_private(path):
            stored = path.read_bytes()
            if stored[:_DIGEST_BYTES] == _checksum(path, stored[_DIGEST_BYTES:]):
                return stored[_DIGEST_BYTES:]
    return None


def write(description: str, code: bytes) -> None:
    path = _path(description)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent):
            return
        handle, draft = tempfile.mkstemp(".lowgemm", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(path, code) + code)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(path.parent)


def _evict(folder: Path) -> None:
    names = [name for name in os.listdir(folder) if name.endswith(".lowgemm")]
    if len(names) > MAX_FILES:
        oldest_first = sorted((folder / name for name in names), key=os.path.getmtime)
        for path in oldest_first[: -MAX_FILES // 2]:
            path.unlink(missing_ok=True)
