"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft that takes the file's place, and its permissions, once all of it has been written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if target.exists() and not target.is_file():
            # A device or a pipe must not be replaced, and a folder raises the usual error.
            with open(path, "wb") as file:
                yield file
            return
        with open(draft, "xb") as file:
            try:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is not None:
            # The draft's name would mean nothing to the user.
            error.filename = os.fspath(path)
            del error.filename2
        raise
