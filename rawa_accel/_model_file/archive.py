"""The model file as a zip archive of `model.json` and its arrays, and the pretrained files."""

import errno
import io
import json
import math
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from rawa_accel._model_file.fields import UnsavableError
from rawa_accel._utils.checks import check_integer
from rawa_accel._utils.files import atomic_write

_FORMAT = "rawa-model"
_INDEX = "model.json"
# A zip member's name starts at this offset of its header.
_NAME_OFFSET = 30
# A compressed file, such as a pretrained model, may unpack to this much.
_MAX_EXPANSION_RATIO = 4
_EXPANSION_SLACK_BYTES = 2**22
_MAX_HEADER_BYTES = 4096
_NPY_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def is_model_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a model file of any version, even a truncated one."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(_NAME_OFFSET + len(_INDEX) + 64)
    name, content = start[_NAME_OFFSET:].partition(_INDEX.encode())[::2]
    return start.startswith(b"PK") and not name and _FORMAT.encode() in content


def write_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Write plain values, containers and arrays. Nothing is pickled."""
    arrays: list[np.ndarray] = []
    index = json.dumps({"format": _FORMAT, **_encode(content, arrays)}, indent=1, allow_nan=False)
    try:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_INDEX), index)
            for number, array in enumerate(arrays):
                with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    except OSError as error:
        if error.errno is None:
            raise
        # The error names the temporary file, or no file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def read_archive(file: IO[bytes], max_version: int) -> tuple[int, Any]:
    """Return the format version and the steps, which are None above `max_version`."""
    with zipfile.ZipFile(file) as archive:
        members = _MemberReader(archive, os.fstat(file.fileno()).st_size)
        index = members.read_index()
        if index["format"] != _FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        version = check_integer("version", index["version"], 1)
        return version, None if version > max_version else _decode(index["steps"], members)


class _MemberReader:
    """Read each member at most once, so that memory is bounded by the size of the file."""

    def __init__(self, archive: zipfile.ZipFile, file_bytes: int) -> None:
        self._archive, self._unread = archive, {each.filename: each for each in archive.infolist()}
        total = sum(each.file_size for each in self._unread.values())
        if total > _MAX_EXPANSION_RATIO * file_bytes + _EXPANSION_SLACK_BYTES:
            raise ValueError(f"its {file_bytes:,} bytes would unpack to {total:,}")

    def _pop_member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._unread:
            raise ValueError(f"{name} is missing, or is used twice")
        info = self._unread.pop(name)
        # zipfile unpacks the other methods without a limit.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by a method other than deflate")
        return info

    def read_index(self) -> Any:
        info = self._pop_member(_INDEX)
        with self._archive.open(info) as member:
            return json.loads(member.read(info.file_size))

    def read_array(self, name: str) -> np.ndarray:
        info = self._pop_member(name)
        with self._archive.open(info) as member:
            # The header states its own length, so it is read from a bounded copy.
            start = io.BytesIO(member.read(_MAX_HEADER_BYTES))
            shape, _, dtype = _NPY_HEADERS[np.lib.format.read_magic(start)](start)
            # If the sizes agree, reading the array reaches the end, which checks the checksum.
            declared = math.prod(shape) * dtype.itemsize
            actual = info.file_size - start.tell()
            if not dtype.hasobject and (declared != actual or not dtype.itemsize):
                raise ValueError(f"{name} declares the shape {shape}, but holds {actual:,} bytes")
            member.seek(0)
            array = np.lib.format.read_array(member, allow_pickle=False)
        return array.astype(dtype.newbyteorder("="), copy=False)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as JSON. What JSON lacks becomes an object whose one key starts with "$"."""

    def encode_all(items: Any) -> list[Any]:
        return [_encode(item, arrays) for item in items]

    if isinstance(value, np.ma.MaskedArray):
        return {"$masked": encode_all([value.filled(0), np.ma.getmaskarray(value)])}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"$objects" if value.dtype.kind == "O" else "$strings": encode_all(value)}
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        kind = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {kind: f"arrays/{len(arrays) - 1}.npy"}
    if isinstance(value, np.random.RandomState):
        return {"$random_state": encode_all(value.get_state())}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return dict(zip(value, encode_all(value.values()), strict=True))
        return {"$dict": [encode_all(pair) for pair in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": encode_all(value)}
    if isinstance(value, list):
        return encode_all(value)
    if isinstance(value, float) and not np.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    kind = type(value).__name__
    raise UnsavableError(f"A model file cannot hold the {kind} {value!r}. Use pickle.")


def _decode(value: Any, members: _MemberReader) -> Any:
    if isinstance(value, list):
        return [_decode(item, members) for item in value]
    if not isinstance(value, dict):
        return value
    decoded = {key: _decode(item, members) for key, item in value.items()}
    match list(decoded.items()):
        case [("$array" | "$scalar" as kind, name)]:
            array = members.read_array(name)
            return array if kind == "$array" else array[()]
        case [("$objects", list(items))]:
            return np.fromiter(items, object, len(items))
        case [("$strings", list(items))]:
            return np.array(items, np.dtypes.StringDType())
        case [("$masked", [data, mask])]:
            return np.ma.MaskedArray(data, mask)
        case [("$random_state", list(state))]:
            generator = np.random.RandomState()
            generator.set_state(tuple(state))
            return generator
        case [("$dict", list(pairs))]:
            return dict(pairs)
        case [("$tuple", list(items))]:
            return tuple(items)
        case [("$float", text)]:
            return float(text)
    return decoded


MODEL_DIRECTORY = Path(__file__).parent.parent / "data" / "models"


def list_pretrained_models() -> dict[str, Path]:
    """Return each pretrained model's path by its name, in alphabetical order."""
    return dict(sorted((path.stem, path) for path in MODEL_DIRECTORY.glob("*.rawa")))


def find_model_path(name: str | os.PathLike[str]) -> Path:
    """Return the file called `name` if there is one, and otherwise that pretrained model."""
    path = Path(name)
    is_bare_name = path.stem == os.fspath(name)
    if path.is_file() or not is_bare_name:
        return path
    pretrained = list_pretrained_models()
    if path.stem not in pretrained and not path.exists():
        message = f"There is no such file, and the pretrained models are {', '.join(pretrained)}"
        raise FileNotFoundError(errno.ENOENT, message, path.stem)
    return pretrained.get(path.stem, path)
