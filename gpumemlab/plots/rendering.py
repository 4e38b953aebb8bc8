"""The former place of `Html` and `render`, until their callers take them from `markup`."""

from .markup import TEMPLATES, Html, render

__all__ = ["TEMPLATES", "Html", "render"]
