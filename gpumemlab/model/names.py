"""OLD NAMES."""

from .schema import dashed, known_name  # noqa: F401
