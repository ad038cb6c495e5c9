"""The bytes of a file: reading an npz archive that may be damaged, and replacing a file safely."""

import errno
import io
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

_NAME_AT = 30  # Where a zip file has the name of its first entry.


def read_entries(file: BinaryIO, first: str) -> dict[str, np.ndarray]:
    """Read an uncompressed archive that starts with the array named `first`.

    Any other file is refused by its first bytes, and the arrays never outgrow the file. Unlike
    `np.load`, this verifies an entry's checksum before it believes the header.
    """
    if file.read(_NAME_AT + len(first))[_NAME_AT:] != first.encode():
        raise ValueError(f"The file does not start with {first}.")
    size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        if any(one.compress_type != zipfile.ZIP_STORED for one in entries):
            raise ValueError("An entry is compressed, and could expand to any size.")
        if sum(max(one.file_size, one.compress_size) for one in entries) > size:
            raise ValueError(f"The entries claim more than the file's {size} bytes.")
        return {one.filename.removesuffix(".npy"): _array(archive.read(one)) for one in entries}


def packed(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, Any]]:
    """Lay the bytes of the arrays end to end, and list each one's type, shape and memory order.

    An entry of an npz archive costs about 250 bytes, which is more than most of these arrays hold.
    """
    table, parts = {}, [np.zeros(0, np.uint8)]
    for name, array in arrays.items():
        order: Any = "F" if array.flags.fnc else "C"
        table[name] = npy.dtype_to_descr(array.dtype), array.shape, order
        parts.append(np.ascontiguousarray(array.ravel(order)).view(np.uint8))
    return np.concatenate(parts), table


def unpacked(data: np.ndarray, table: dict[str, Any]) -> dict[str, np.ndarray]:
    """Undo `packed`. Each byte goes into one array, so together they are no larger than `data`."""
    arrays, start = {}, 0
    for name, (description, shape, order) in table.items():
        if min(shape, default=0) < 0:
            raise ValueError(f"An array claims the shape {shape}.")
        flat = np.frombuffer(data, npy.descr_to_dtype(description), math.prod(shape), start)
        arrays[name], start = flat.copy().reshape(shape, order=order), start + flat.nbytes
    return arrays


def _array(content: bytes) -> np.ndarray:
    """Read one npy entry, after checking that its header agrees with its length."""
    stream = io.BytesIO(content)
    short = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
    if math.prod(shape) * max(dtype.itemsize, 1) != len(content) - stream.tell():
        raise ValueError(f"An entry claims the shape {shape}, and has {len(content)} bytes.")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a draft that takes the place and permissions of `path` once it is wholly written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if target.exists() and not target.is_file():
            # A device or a pipe must not be replaced, and a folder raises the usual error.
            with open(path, "wb") as file:
                yield file
            return
        # Replacing a file needs only the folder's permission, so the file's own is checked here.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise PermissionError(errno.EACCES, "The file is write-protected")
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            # Windows removes only a closed file, and a failure here must not hide the first error.
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        if error.errno is not None:
            # The draft's name would mean nothing to the user.
            error.filename = os.fspath(path)
            del error.filename2
        raise
