"""The cell magics `%%explain` and `%%gpumem`."""

from __future__ import annotations

from typing import Any

import gpumemlab

from ..model.errors import InputError


def load_ipython_extension(shell: Any) -> None:
    def explain(line: str, cell: str) -> object:
        """Explain the error pasted below. Unlike a string, the cell may hold any quotes."""
        return gpumemlab.explain(f"{line}\n{cell}")

    def gpumem(line: str, cell: str) -> None:
        """Trace the cell's CuPy and PyTorch allocations. `%%gpumem NAME` keeps the recording in that variable."""
        name = line.strip()
        if name and not name.isidentifier():
            raise InputError(f"%%gpumem takes a variable's name, not {name!r}")
        # The empty line stands for the magic's own, so that line numbers are the cell's.
        source = "\n" + shell.transform_cell(cell)
        # Cached, so that the recording and any traceback can quote its lines.
        code = compile(source, shell.compile.cache(source), "exec")
        with gpumemlab.record() as recording:
            if name:
                shell.user_ns[name] = recording
            exec(code, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(explain, "cell")
    shell.register_magic_function(gpumem, "cell")
