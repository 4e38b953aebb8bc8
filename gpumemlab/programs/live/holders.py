"""The variables that keep GPU memory alive."""

from __future__ import annotations

import gc
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .pools import started_torch

MAX_OBJECTS, MAX_DEPTH = 100_000, 12  # searched under each variable
LAST_OUTPUTS = "__", "___"  # IPython's
# Through these, every variable would reach every array.
CODE = type, types.ModuleType, types.FunctionType, types.MethodType
SHELL_MODULES = "IPython", "ipykernel", "ipywidgets"


def find_holders(variables: Mapping[str, Any]) -> dict[str, int]:
    """Bytes by holder, largest first.

    Variables that reach the same blocks are named together, as the memory goes only with the last of them.
    """
    sizes: dict[int, int] = {}
    names: dict[int, list[str]] = defaultdict(list)
    for name, value in list(variables.items()):
        if name.startswith("__") and name not in LAST_OUTPUTS:
            continue
        for address, size in _blocks_under(value, variables).items():
            sizes[address] = size
            names[address].append(name)
    held: Counter[str] = Counter()
    for address, size in sizes.items():
        held[", ".join(names[address])] += size
    return dict(held.most_common())


def _blocks_under(root: Any, namespace: object) -> dict[int, int]:
    """Sizes by address."""
    cupy, torch = sys.modules.get("cupy"), started_torch()
    blocks: dict[int, int] = {}
    seen, queue = {id(namespace)}, deque([(root, 0)])
    while queue and len(seen) < MAX_OBJECTS:
        value, depth = queue.popleft()
        kind = type(value)  # isinstance would run a proxy's own code
        if id(value) in seen or issubclass(kind, CODE):
            continue
        seen.add(id(value))
        if cupy and issubclass(kind, cupy.ndarray):
            blocks[value.data.mem.ptr] = value.data.mem.size
        elif torch and issubclass(kind, torch.Tensor):
            if value.is_cuda and value.layout == torch.strided:
                storage = value.untyped_storage()
                blocks[storage.data_ptr()] = storage.nbytes()
            if value.is_leaf:
                queue.append((value.grad, depth))
        elif depth < MAX_DEPTH and not str(kind.__module__).startswith(SHELL_MODULES):
            queue.extend((inner, depth + 1) for inner in _contents(value))
    return {address: size for address, size in blocks.items() if size}


def _contents(value: object) -> Iterator[object]:
    inside = (inner for inner in gc.get_referents(value) if not issubclass(type(inner), str | int | float))
    return islice(inside, MAX_OBJECTS)
