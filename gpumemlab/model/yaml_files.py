"""OLD NAMES."""

from .reading import read_yaml  # noqa: F401
