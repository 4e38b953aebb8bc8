"""Reading a file within a limit."""

from pathlib import Path

from .errors import InputError
from .sizes import format_size


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's content, refused when it is over `limit`."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size <= limit and len(data := file.read(limit + 1)) <= limit:
                return data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} is over the limit of {format_size(limit)}")
