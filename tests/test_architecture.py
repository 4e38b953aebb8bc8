import ast
from importlib.util import resolve_name
from pathlib import Path

import gpumemlab

PACKAGE = Path(gpumemlab.__file__).parent
MODULES = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]


def imports(path):
    package = ".".join(["gpumemlab", *path.parent.parts])
    for node in ast.walk(ast.parse((PACKAGE / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_model_needs_no_gpu_and_draws_nothing():
    for path in (path for path in MODULES if path.parts[0] == "model"):
        assert not any(name.split(".")[0] in ("cupy", "matplotlib") for name in imports(path)), path


def test_experiments_never_see_the_simulator():
    for path in (path for path in MODULES if path.parent.name == "experiments" and path.stem != "plan"):
        assert "target.profile" not in (PACKAGE / path).read_text(encoding="utf-8")
        assert not any("simulator" in name for name in imports(path)), path
