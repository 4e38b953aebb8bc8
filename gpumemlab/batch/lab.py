"""`gpumemlab lab`: JupyterLab on the user's copies of the notebooks."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..model.errors import InputError
from ..results.files import writable_folder, write_file
from .notebooks import NOTEBOOKS

DEFAULT_FOLDER = "gpumemlab-notebooks"


def copy_notebooks(folder: str | Path) -> Path:
    """Copy those that are missing; one that is there is the user's."""
    target = writable_folder(folder)
    for notebook in NOTEBOOKS.glob("*.ipynb"):
        if not os.path.lexists(target / notebook.name):
            write_file(target / notebook.name, notebook.read_bytes())
    return target


def open_lab(words: list[str], port: int | None = None) -> None:
    """`words` are a folder and Jupyter's options. The kernel is this interpreter; token and loopback defaults stand."""
    from jupyterlab.labapp import LabApp

    options = [word for word in words if word.startswith("-")]
    folders = [word for word in words if not word.startswith("-")]
    if len(folders) > 1:
        raise InputError(f"lab takes one folder, not {' and '.join(folders)}: write Jupyter's options as --name=value")
    if port is not None:
        options.append(f"--port={port}")
    os.chdir(copy_notebooks(folders[0] if folders else DEFAULT_FOLDER))
    # Otherwise a `python3` kernel of another environment, which lacks this package, could win.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    # Jupyter refuses to start as root, which is what a container's user usually is.
    LabApp.launch_instance(["--LabApp.default_url=/lab/tree/start.ipynb", "--allow-root", *options])
