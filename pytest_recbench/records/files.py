"""Read and write baseline files and reports, and read JSON documents from archives."""

import bz2
import contextlib
import errno
import gzip
import hashlib
import json
import lzma
import os
import re
import secrets
import tarfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from pydantic import BaseModel, ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records import migrations
from pytest_recbench.records.baselines import BASELINE_FORMAT, BaselineFile
from pytest_recbench.records.results import REPORT_FORMAT, Report
from pytest_recbench.units import quantity

_RESTORE = "Restore it from version control, or delete it and record it again."
_READER_TIMEOUT = 10.0
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_CONFLICT = re.compile(
    rb"^<{7}[^\n]*\n(.*?)(?:^\|{7}.*?)?^={7}\r?\n(.*?)^>{7}[^\n]*\n?", re.MULTILINE | re.DOTALL
)
MAX_DOCUMENT = 2**30
"""The largest JSON document that is read, in bytes after decompression."""
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


class _DuplicateKeyError(ValueError):
    pass


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict for `json.loads`, and raise on a duplicate key instead of keeping the last."""
    data = dict(pairs)
    if len(data) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _DuplicateKeyError(f"the key {key!r} is given twice; keep one")
    return data


def read_file(path: Path) -> BaselineFile | Report:
    return parse_file(path, read_json(path))


def parse_file(path: Path, data: Any) -> BaselineFile | Report:
    """Validate JSON data as a baseline file or a report, after upgrading an older format."""
    if isinstance(data, dict) and data.get("kind") == "trace":
        raise RecbenchError(f"{path} is a trace. Replay it with the `trace` setting.")
    is_baselines = isinstance(data, dict) and "kind" in data
    check_format(path, data, BASELINE_FORMAT if is_baselines else REPORT_FORMAT)
    try:
        migrations.upgrade(data)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RecbenchError(f"{path} is damaged: {error!r}. {_RESTORE}") from None
    try:
        return (BaselineFile if is_baselines else Report).model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise RecbenchError(f"{path} is damaged at {where}: {problem['msg']}. {_RESTORE}") from None


def parse_old_baselines(path: Path, raw: bytes) -> BaselineFile | None:
    """Parse a baseline file from git's history. None if it was damaged then."""
    with contextlib.suppress(RecbenchError):
        file = parse_file(path, parse_json(path, raw))
        return file if isinstance(file, BaselineFile) else None
    return None


def check_format(name: object, data: Any, newest: int) -> None:
    """Raise unless `data` has a format version from 1 to `newest`."""
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise RecbenchError(f"{name} is not a recbench file: it has no format version.")
    if version > newest:
        raise RecbenchError(
            f"{name} has format {version}, and this release reads up to {newest}. "
            "Upgrade pytest-recbench."
        )


def read_json(path: Path) -> Any:
    return parse_json(path, read_bytes(path))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RecbenchError(f"cannot read {path}: {error.strerror}") from None


def conflict_sides(raw: bytes) -> list[bytes]:
    """Return a file as each side of a merge conflict has it. Empty if it has no conflict."""
    return [_CONFLICT.sub(side, raw) for side in (rb"\1", rb"\2")] if _CONFLICT.search(raw) else []


def parse_json(path: Path, raw: bytes) -> Any:
    try:
        return json.loads(raw, object_pairs_hook=unique_keys)
    except _DuplicateKeyError as error:
        raise RecbenchError(f"{path} looks badly merged: {error}") from None
    except (ValueError, RecursionError) as error:
        if re.search(rb"^(<{7}|>{7})", raw, re.MULTILINE):
            raise RecbenchError(
                f"{path} has merge-conflict markers. In baselines, `pytest --recbench-update` "
                "with any one benchmark keeps the entries of both sides."
            ) from None
        raise RecbenchError(f"{path} is cut short or is not JSON ({error}). {_RESTORE}") from None


def write_file(path: Path, content: BaseModel, *, compact: bool = False) -> None:
    """Write a model as JSON that diffs well. `compact` leaves out fields at their defaults."""
    data = content.model_dump(mode="json", exclude_defaults=compact)
    write_text(path, _layout(data) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def is_stream(path: Path) -> bool:
    """Return whether `path` can only be appended to, like a pipe, a device or /dev/stdout."""
    if not path.exists() or path.is_dir():
        return False
    # A shell's `> log` makes /dev/stdout a link to a plain file, which the shell still holds open.
    outputs = [Path(f"/proc/self/fd/{number}") for number in (1, 2)]
    return not path.is_file() or any(one.exists() and path.samefile(one) for one in outputs)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file to be replaced atomically, so that a reader sees the old one or the new one.

    A symlink stays a symlink, and a stream is written to directly.
    """
    try:
        with _open_stream(path) if is_stream(path) else _atomic_file(path) as file:
            yield file
    except OSError as error:
        raise RecbenchError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _atomic_file(path: Path) -> Iterator[IO[bytes]]:
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _open_stream(path: Path) -> IO[bytes]:
    """Open a stream for appending, with a timeout: `open` hangs on a pipe that nothing reads."""
    deadline = time.monotonic() + _READER_TIMEOUT
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
            if time.monotonic() > deadline:
                raise RecbenchError(f"cannot write {path}: nothing reads that pipe") from None
            time.sleep(0.05)
        else:
            os.set_blocking(descriptor, True)
            return os.fdopen(descriptor, "ab")


def file_stem(test_id: str) -> str:
    """Return a name for a benchmark's files that is safe, readable and unique."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", test_id.partition("::")[2] or test_id).strip("_.-")
    return f"{name[:100]}-{hashlib.sha256(test_id.encode()).hexdigest()[:6]}"


def _layout(value: Any, indent: str = "") -> str:
    """Format JSON with each innermost object on one line, so a diff has one line per figure."""
    inner = indent + "  "
    if isinstance(value, dict) and any(map(_holds_object, value.values())):
        lines = [f"{inner}{_inline(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and _holds_object(value):
        # Of the items of lists, only a report's results are too long for one line each.
        lines = [
            _layout(item, inner) if isinstance(item, dict) and "metrics" in item else _inline(item)
            for item in value
        ]
        return "[\n" + ",\n".join(inner + line for line in lines) + f"\n{indent}]"
    return _inline(value)


def _holds_object(value: Any) -> bool:
    return any(map(_holds_object, value)) if isinstance(value, list) else isinstance(value, dict)


def _inline(value: Any) -> str:
    return _ENCODER.encode(whole_numbers(value))


def whole_numbers(value: Any) -> Any:
    """Return JSON data with whole floats as integers (2 for 2.0), as files store them."""
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the file name and data of each JSON document in a file, an archive or a folder.

    Documents may be compressed. They are read one at a time, and nothing is unpacked to disk.
    """
    found = False
    try:
        for name, stream in _streams(path):
            found = True
            yield name, _parse(name, stream)
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise RecbenchError(f"cannot read {path}: {reason}") from None
    if not found:
        raise RecbenchError(f"{path} holds no .json file")


def _is_json(name: str) -> bool:
    # Archives made on macOS have a hidden twin of each file.
    return bool(re.fullmatch(r"[^.].*\.json(\.gz|\.bz2|\.xz)?", PurePosixPath(name).name, re.I))


def _streams(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and open stream of each JSON file at `path`."""
    if path.is_dir():
        for file in sorted(path.iterdir()):
            if _is_json(file.name) and file.is_file():
                with file.open("rb") as stream:
                    yield file.name, stream
    elif path.exists() and not path.is_file():
        raise RecbenchError(f"{path} is not a file or a folder")
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and _is_json(member.name):
                    content = archive.extractfile(member)
                    assert content is not None
                    yield PurePosixPath(member.name).name, content
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as bundle:
            for name in filter(_is_json, bundle.namelist()):
                yield PurePosixPath(name).name, bundle.open(name)
    else:
        with path.open("rb") as stream:
            yield path.name, stream


def _parse(name: str, stream: IO[bytes]) -> Any:
    """Parse one JSON document, decompressing it if its first bytes call for that."""
    start = stream.read(8)
    stream.seek(0)
    for magic, opener in _OPENERS.items():
        stream = opener(stream) if start.startswith(magic) else stream
    raw = bytearray()
    while chunk := stream.read(2**24):
        raw += chunk
        if len(raw) > MAX_DOCUMENT:
            limit = quantity(MAX_DOCUMENT, "B")
            raise RecbenchError(f"{name} is larger than the limit of {limit}; record fewer steps")
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RecbenchError(f"{name} is cut short or is not JSON ({error})") from None
