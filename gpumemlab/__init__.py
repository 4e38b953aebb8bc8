"""Measure a GPU's allocation rules, and predict what will fit."""

import builtins

import lazy_loader

__version__ = "0.3.0"

# The stub lists the public names. Each loads on first use, so that importing the package costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if hasattr(builtins, "get_ipython") and builtins.get_ipython():
    __getattr__("load_ipython_extension")(builtins.get_ipython())
