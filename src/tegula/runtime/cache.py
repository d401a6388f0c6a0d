"""The disk cache: a key names a folder of entries. Whatever goes wrong, an entry is just missing."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tegula
from tegula.targets.llvm import toolchain

MAX_KEYS = 4096
_SUM = hashlib.sha256().digest_size


def _folder() -> Path:
    import platformdirs

    chosen = os.environ.get("TEGULA_CACHE_DIR")
    return (Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("tegula")) / "compiled"


@functools.cache
def _compiler() -> bytes:
    """Stands for Tegula's own source, and the LLVM that it drives."""
    sources = sorted(Path(tegula.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join([toolchain.version().encode(), *map(Path.read_bytes, sources)])).digest()


def key_for(*parts: object) -> str:
    """The key of what this compiler makes from `parts`, which must have the same `repr` in every process."""
    return hashlib.sha256(_compiler() + ascii(parts).encode()).hexdigest()[:40]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> Iterator[bytes]:
    """The entries that are whole, and that nobody but this user can have written."""
    with contextlib.suppress(OSError):
        for path in sorted((_folder() / key).iterdir()):
            with contextlib.suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                    checksum, content = file.read(_SUM), file.read()
                    if checksum == _checksum(key, content):
                        yield content


def write(key: str, name: str, content: bytes) -> None:
    """Adds or replaces an entry, all at once."""
    with contextlib.suppress(OSError):
        folder = _folder()
        for each in folder.parent, folder, folder / key:
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder / key)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(draft, folder / key / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(folder)


def _evict(folder: Path) -> None:
    """Removes the older half of the keys when there are too many."""
    if len(os.listdir(folder)) > MAX_KEYS:
        for old in sorted(folder.glob("[0-9a-f]" * 40), key=os.path.getmtime)[: MAX_KEYS // 2]:
            shutil.rmtree(old, ignore_errors=True)
