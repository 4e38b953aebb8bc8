import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import gpumemlab

PACKAGE = Path(gpumemlab.__file__).parent
LAYERS = "model plots results device experiments widgets batch report programs cli __main__".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(module):
    """All that a file imports, inside functions and for type checkers too."""
    path = MODULES[module]
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source


OWN_IMPORTS = {module: set(imports(module)) & MODULES.keys() for module in MODULES}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_point_down_so_the_kit_needs_nothing_from_programs():
    upward = [(a, b) for a, imported in OWN_IMPORTS.items() for b in imported if layer(b) > layer(a)]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(OWN_IMPORTS).static_order()) == MODULES.keys()


def test_the_replay_needs_no_gpu_and_draws_nothing():
    for module in MODULES:
        if module.startswith("gpumemlab.model"):
            assert not {name.split(".")[0] for name in imports(module)} & {"cupy", "matplotlib"}, module


def test_experiments_never_see_the_simulator():
    for module, path in MODULES.items():
        if path.parent.name == "experiments":
            assert "device.profile" not in path.read_text(encoding="utf-8").replace("device.profiles", ""), module
            assert not any("simulator" in name for name in imports(module)), module


def test_every_public_name_loads():
    assert all(getattr(gpumemlab, name) for name in gpumemlab.__all__)
