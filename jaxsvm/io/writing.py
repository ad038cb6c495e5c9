"""Writing a file whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
