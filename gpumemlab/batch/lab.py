"""`gpumemlab lab`: JupyterLab on the user's copies of the notebooks."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from jupyter_server.base.handlers import AuthenticatedFileHandler
from jupyterlab.labapp import LabApp

from ..model.errors import InputError
from ..results.files import writable_folder, write_file
from ..results.results import is_our_page
from .notebooks import NOTEBOOKS

DEFAULT_FOLDER = "gpumemlab-notebooks"


class ReportFiles(AuthenticatedFileHandler):
    """Jupyter's own handler of files, with its login, under which a report's links work."""

    def check_referer(self) -> bool:
        """JupyterLab's HTML viewer sends no Referer. Only the browser can set this header, which proves the same."""
        return self.request.headers.get("Sec-Fetch-Site") == "same-origin" or super().check_referer()

    def set_extra_headers(self, path: str) -> None:
        """Jupyter gives a page scripts but no login cookie, and so its links fail. Ours need the reverse."""
        if is_our_page(Path(self.root, path)):
            policy = self.content_security_policy.replace("allow-scripts", "allow-same-origin allow-downloads")
            self.set_header("Content-Security-Policy", policy)


def copy_notebooks(folder: str | Path) -> Path:
    """Copy the notebooks that the folder lacks. One that is there is the user's."""
    target = writable_folder(folder)
    for notebook in NOTEBOOKS.glob("*.ipynb"):
        if not os.path.lexists(target / notebook.name):
            write_file(target / notebook.name, notebook.read_bytes())
    return target


def open_lab(words: list[str], port: int | None) -> None:
    """Start JupyterLab, with its own token and loopback defaults. `words` are a folder and Jupyter's options."""
    options = [word for word in words if word.startswith("-")]
    folders = [word for word in words if word not in options] or [DEFAULT_FOLDER]
    if len(folders) > 1:
        raise InputError(f"lab takes one folder, not {' and '.join(folders)}: write Jupyter's options as --name=value")
    if port is not None:
        options.append(f"--port={port}")
    if os.name == "posix":  # Jupyter may choose a login shell, whose profile resets PATH
        options.append(f"--ServerApp.terminado_settings=shell_command={os.environ.get('SHELL', 'sh')}")
    os.chdir(copy_notebooks(folders[0]))
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # or a `python3` kernel of another environment could win
    LabApp.launch_instance(
        [
            "--LabApp.default_url=/lab/tree/start.ipynb",
            f"--ContentsManager.files_handler_class={__name__}.ReportFiles",
            "--allow-root",  # which is what a container's user usually is
            *options,
        ]
    )
