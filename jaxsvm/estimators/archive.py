"""Reading the arrays of an npz file that may be damaged, or may lie about their sizes."""

import io
import math
import zipfile
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy


def read_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """Unlike `np.load`, this verifies an entry's checksum before it believes the header."""
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        return {one.filename.removesuffix(".npy"): _array(archive.read(one)) for one in entries}


def _array(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    short = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
    if math.prod(shape) * max(dtype.itemsize, 1) != len(content) - stream.tell():
        raise ValueError(f"An entry claims the shape {shape}, and has {len(content)} bytes.")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
