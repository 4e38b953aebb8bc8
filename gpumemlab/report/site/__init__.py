"""A static site from result folders. It holds a copy of each result, so it can be rebuilt from itself."""

from .build import Site, build_site

__all__ = ["Site", "build_site"]
