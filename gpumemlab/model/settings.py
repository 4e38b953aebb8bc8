"""OLD NAMES."""

from .pytorch import ASYNC_BACKEND, VARIABLE, Settings  # noqa: F401
