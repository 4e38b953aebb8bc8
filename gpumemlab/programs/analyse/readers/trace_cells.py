"""OLD NAMES."""

from .traces import ALLOC, FREE, OUR_COLUMNS, REFUSED  # noqa: F401
