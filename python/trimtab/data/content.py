"""A file's bytes, unpacked as they are read."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from trimtab.data import formats
from trimtab.errors import InputError, reason_of, writing

# Text shrinks to a third or a tenth, and padded token ids to a hundredth.
FREE_BYTES, MOST_GROWTH = 64 * 2**20, 200
TOO_PACKED = f"unpacks to more than the limit of 64 MiB plus {MOST_GROWTH} times its size"

_TRIED_BYTES = 4 * 2**20  # of a packed file, before its first row is read
_CHUNK = 2**20
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError)


def _arrow_codec(name: str, file: IO[bytes]) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return pyarrow.CompressedInputStream(file, name)


_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": functools.partial(_arrow_codec, "zstd"),
    rb"\x04\x22\x4d\x18": functools.partial(_arrow_codec, "lz4"),
}


class Content(NamedTuple):
    """A file, or a member of a zip archive. It can be read many times, also at once."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def suffix(self) -> str:
        return formats.suffix_of(str(self))

    def start(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as opened:
            with self._reading():
                stored = file = opened.enter_context(self.path.open("rb"))
                if self.member:
                    archive = opened.enter_context(zipfile.ZipFile(stored))
                    file = opened.enter_context(archive.open(self.member))  # type: ignore[arg-type]
                magic = file.peek(16)
                for pattern, codec in _CODECS.items():
                    if re.match(pattern, magic):
                        file = opened.enter_context(codec(file))
            yield file if file is stored else io.BufferedReader(_Unpacked(self, file, stored))

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        with self.open() as file:
            if file.seekable():
                yield file
                return
            with tempfile.TemporaryFile(buffering=0) as copy:
                with writing(f"a copy of {self} in {tempfile.gettempdir()}"):
                    shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy

    def try_unpacking(self) -> None:
        """Finds a bomb at once. To tokenise its rows up to the limit would take minutes."""
        with self.open() as file:
            raw = getattr(file, "raw", None)
            while isinstance(raw, _Unpacked) and raw.taken < _TRIED_BYTES and file.read(_CHUNK):
                pass

    def members(self) -> list[str] | None:
        """None unless this is a zip archive."""
        if self.member or formats.FORMATS.get(self.suffix) == "workbook":
            return None
        if self.start(4) not in (b"PK\3\4", b"PK\5\6"):
            return None
        with self._reading(), zipfile.ZipFile(self.path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        if is_bomb(sum(member.file_size for member in members), self.path.stat().st_size):
            raise InputError(f"{self} {TOO_PACKED}; if it is sound, unpack it")
        return [member.filename for member in members]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, zipfile.BadZipFile) as error:
            if strerror := getattr(error, "strerror", None):
                raise InputError(f"cannot read {self}: {strerror}") from None
            raise InputError(
                f"{self} cannot be unpacked ({reason_of(error)}); download or pack it again"
            ) from None


def is_bomb(unpacked: int, packed: int) -> bool:
    return unpacked > FREE_BYTES + MOST_GROWTH * packed


class _Unpacked(io.RawIOBase):
    def __init__(self, content: Content, file: IO[bytes], stored: IO[bytes]) -> None:
        self._content = content
        self._file = file
        self._stored = stored
        self._first = stored.tell() if content.member else 0
        self._given = 0

    @property
    def taken(self) -> int:
        return self._stored.tell() - self._first

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._content._reading():
            data = self._file.read(min(len(buffer), _CHUNK))
        self._given += len(data)
        if is_bomb(self._given, self.taken):
            raise InputError(f"{self._content} {TOO_PACKED}; if it is sound, unpack it")
        buffer[: len(data)] = data
        return len(data)
