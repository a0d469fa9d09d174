"""The cache on disk: plans, verdicts, and TensorRT's own timing and kernel caches.

An entry is one file, renamed into place, that begins with its own checksum. So kernels need no
lock, and anything that goes wrong is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import platformdirs

from nbtrt.core.files import replacing
from nbtrt.core.settings import parse_bytes
from nbtrt.core.version import __version__

DEFAULT_SIZE = "8G"
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{64}\.entry(\.[0-9a-f]{8}\.tmp)?")


def cache_key(*parts: Any) -> str:
    """Return a hash of `parts` and nbtrt's version, to name an entry."""
    text = json.dumps([__version__, *parts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


class Cache:
    """Stores bytes by key, in a folder that any number of notebook kernels can share."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        default = platformdirs.user_cache_dir("nbtrt")
        self.folder = Path(os.environ.get("NBTRT_CACHE_DIR") or default).expanduser()
        self.cap = parse_bytes(
            os.environ.get("NBTRT_CACHE_SIZE") or DEFAULT_SIZE, "NBTRT_CACHE_SIZE"
        )

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"

    def has(self, key: str) -> bool:
        """Return whether there is an entry for the key, without verifying its checksum."""
        return self.enabled and os.path.exists(self._path(key))

    def get(self, key: str) -> bytes | None:
        """Return the entry's bytes, or None if it is missing or damaged."""
        if not self.enabled:
            return None
        try:
            with self._path(key).open("rb", buffering=0) as file:
                checksum, data = file.read(32), file.readall()
        except OSError:
            return None
        if checksum != _entry_digest(key, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # eviction goes by last use
        return data

    def put(self, key: str, data: bytes) -> None:
        """Store an entry, evicting the least recently used to make room.

        Nothing is stored, and nothing raised, if it exceeds the cap or the disk refuses it.
        """
        if not self.enabled or len(data) + 32 > self.cap:
            return
        with contextlib.suppress(OSError):
            # Plans are native code, so other users must not be able to plant one.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.shrink_to(self.cap - len(data) - 32)
            with replacing(self._path(key), durable=False) as file:
                file.write(_entry_digest(key, data))
                file.write(data)

    def _entries(self) -> list[tuple[float, int, Path]]:
        found = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):  # another kernel has just removed it
                    if _ENTRY_NAME.fullmatch(path.name):
                        status = path.stat()
                        found.append((status.st_mtime, status.st_size, path))
        return sorted(found)

    def size(self) -> int:
        """Return the total size of the entries in bytes."""
        return sum(size for _, size, _ in self._entries())

    def shrink_to(self, limit: int) -> int:
        """Remove the least recently used entries, down to `limit` bytes. Return the bytes freed."""
        entries = self._entries()
        excess, freed = sum(size for _, size, _ in entries) - limit, 0
        for _, size, path in entries:
            if freed >= excess:
                break
            with contextlib.suppress(OSError):
                path.unlink()
                freed += size
        return freed


def _entry_digest(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()


def clear_cache() -> int:
    """Empty nbtrt's cache on disk (docs/install.md), and return the bytes freed.

    Example:
        >>> nbtrt.clear_cache() > 0
        True
    """
    return Cache().shrink_to(-1)
