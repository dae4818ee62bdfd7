"""Keeps KV pages on disk, one file each, so that conversations survive a restart.

Format 1: `v1-KIND-HASH.kv` holds the page's bytes as `KvLayout` gives them, then their CRC-32, little-endian. A
page of the kind `state` has its bytes as `StateLayout` gives them.
"""

import logging
import os
import re
import time
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from tidegate.checkpoint.stored import Bytes
from tidegate.errors import TidegateError
from tidegate.kvcache.tier import PageHash

VERSION = 1
CHECKSUM_BYTES = 4
# A number in place of the suffix marks a write that was cut off.
OUR_FILES = re.compile(rf"v{VERSION}-(global|window|state)-[0-9a-f]{{32}}\.(kv|\d+)")
# Servers may share a folder. Each lists it again after writing this fraction of the limit, which bounds the excess.
RESCAN_FRACTION = 0.01
DEMOTION_NS = 10 * 365 * 86400 * 10**9  # A file's time is its place in the eviction order, which so survives a restart.

log = logging.getLogger(__name__)


class DamagedPage(Exception):
    """A page's file was missing or damaged. It has been removed, and its tokens must be computed again."""


class DiskCache:
    """Evicts the least recently used pages to stay within `limit_bytes`. Other files in the folder are left alone."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path, self._limit_bytes = path, limit_bytes
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            files = self._list()
        except OSError as error:
            raise TidegateError(
                f"cannot keep conversations in {path}: {error.strerror}; name another folder"
            ) from error
        self._adopt(files)
        self._has_warned = False
        self._make_room(0)

    def __contains__(self, page_hash: PageHash) -> bool:
        return file_name(page_hash) in self._sizes

    def touch(self, hashes: list[PageHash]) -> None:
        """Marks these pages as used, in this order. Those that are not on disk are ignored."""
        for file in map(file_name, hashes):
            with suppress(KeyError, OSError):
                self._sizes.move_to_end(file)
                _mark_used(self._path / file)

    def demote(self, page_hash: PageHash) -> None:
        """Has a page evicted before all those that were not demoted, if it is on disk."""
        with suppress(KeyError, OSError):
            self._sizes.move_to_end(file_name(page_hash), last=False)
            _mark_used(self._path / file_name(page_hash), DEMOTION_NS)

    def remove(self, page_hash: PageHash) -> None:
        self._remove(file_name(page_hash))

    def read_into(self, page_hash: PageHash, target: Bytes) -> None:
        """Fills `target` with the page, or raises DamagedPage."""
        with suppress(OSError), (self._path / file_name(page_hash)).open("rb") as file:
            if file.readinto(target.data) == len(target) and file.read() == checksum(target):
                return
        log.warning("%s is missing or damaged; its tokens will be computed again", self._path / file_name(page_hash))
        self._remove(file_name(page_hash))
        raise DamagedPage

    def write(self, page_hash: PageHash, page: Bytes) -> None:
        """Saves a page, evicting others if need be. A failure is logged once, and fails no request."""
        path, nbytes = self._path / file_name(page_hash), len(page) + CHECKSUM_BYTES
        if nbytes > self._limit_bytes:
            return
        self._unscanned_bytes += nbytes
        if self._unscanned_bytes > RESCAN_FRACTION * self._limit_bytes:
            self._rescan()
        self._make_room(nbytes)
        unfinished = path.with_suffix(f".{os.getpid()}")
        try:
            unfinished.touch(0o600)
            with unfinished.open("wb") as file:
                file.writelines([page.data, checksum(page)])
            unfinished.replace(path)
        except OSError as error:
            self._remove(unfinished.name)
            if not self._has_warned:
                log.warning("cannot save conversations in %s: %s", self._path, error.strerror)
            self._has_warned = True
        else:
            self.nbytes += nbytes - self._sizes.pop(path.name, 0)
            self._sizes[path.name] = nbytes
            with suppress(OSError):
                _mark_used(path)

    def check_invariants(self) -> None:
        """Raises AssertionError if the count of bytes is wrong or over the limit."""
        assert self.nbytes == sum(self._sizes.values()), "the disk cache has lost count of its bytes"
        assert self.nbytes <= self._limit_bytes, "the disk cache is over its limit"

    def _list(self) -> list[tuple[str, int]]:
        """Returns the file name and size of every server's pages, with the least recently used first."""
        files = []
        with os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another server may have just removed it.
                    if OUR_FILES.fullmatch(entry.name):
                        files.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
        return [(name, size) for _, name, size in sorted(files)]

    def _adopt(self, files: list[tuple[str, int]]) -> None:
        self._sizes = OrderedDict(files)
        self.nbytes, self._unscanned_bytes = sum(self._sizes.values()), 0

    def _rescan(self) -> None:
        try:
            self._adopt(self._list())
        except OSError:  # The write that follows reports what is wrong with the folder.
            self._unscanned_bytes = 0

    def _make_room(self, nbytes: int) -> None:
        while self.nbytes + nbytes > self._limit_bytes:
            self._remove(next(iter(self._sizes)))

    def _remove(self, file: str) -> None:
        self.nbytes -= self._sizes.pop(file, 0)
        with suppress(OSError):
            (self._path / file).unlink()


def _mark_used(path: Path, ns_ago: int = 0) -> None:
    """Sets the time itself, since the system's timestamps are too coarse to order pages that are used together."""
    used_at = time.time_ns() - ns_ago
    os.utime(path, ns=(used_at, used_at))


def file_name(page_hash: PageHash) -> str:
    return f"v{VERSION}-{page_hash.kind.name.lower()}-{page_hash.digest.hex()}.kv"


def checksum(page: Bytes) -> bytes:
    return zlib.crc32(page.data).to_bytes(CHECKSUM_BYTES, "little")
