"""The cell magics: `%%explain`, and `%%gpumem`."""

from __future__ import annotations

from typing import Any

import gpumemlab

from .record import magic


def load_ipython_extension(shell: Any) -> None:
    def explain(line: str, cell: str) -> object:
        """Explain the error pasted below. Unlike a string, the cell may hold any quotes."""
        return gpumemlab.explain(f"{line}\n{cell}")

    shell.register_magic_function(explain, "cell")
    magic.load_ipython_extension(shell)
