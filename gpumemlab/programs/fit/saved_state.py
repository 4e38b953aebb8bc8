"""A copy in host memory of all that a training step changes, and the way back to it.

A job is only a function, so its model and optimizer are found among all the objects of the process.
"""

from __future__ import annotations

import gc
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from typing import Any

import psutil
from numpy.random import BitGenerator, RandomState

from ...model.errors import InputError
from ...model.sizes import format_size

CONTAINERS = dict, OrderedDict, defaultdict, list, deque
# These keep state in C++ or in other processes, which an error inside a step leaves broken.
DISTRIBUTED = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DTensor", "DeepSpeedEngine"}


class SavedTensor:
    """A tensor's values. It does not keep the tensor alive, so memory that the job frees is really free."""

    def __init__(self, tensor: Any) -> None:
        self._torch = sys.modules["torch"]
        self._device = tensor.device
        self._values = tensor.data.to("cpu", copy=True)
        self.alive = self._torch.utils.weak.TensorWeakRef(tensor)

    def restore(self) -> Any:
        """Return the tensor with its old values. One that is still alive keeps its address, as CUDA graphs need."""
        torch = self._torch
        tensor = self.alive()
        values = self._values
        if tensor is None:
            tensor = values.to(self._device, copy=True)
            self.alive = torch.utils.weak.TensorWeakRef(tensor)
        elif tensor.layout != torch.strided or tensor.shape != values.shape or tensor.dtype != values.dtype:
            tensor.data = values.to(self._device, copy=True)
        else:
            # An expanded tensor shows one element many times, and PyTorch will not write it so.
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            with torch.inference_mode():
                tensor.data[distinct].copy_(values[distinct])
        return tensor


class TensorId(int):
    """Stands for a tensor in the copy of a container."""


class SavedState:
    """Every random generator, every weight, and every object that has `load_state_dict`, as they are now."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._undo_draws: list[Callable[[], object]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id: a container, and its copy
        self._weights: list[tuple[Any, bool, Any]] = []  # each with its `requires_grad` and its gradient
        self._tensors: dict[int, Any] = {}  # by id: first the tensors, and then a SavedTensor for each
        self.has_optimizer = False

        found = _find(self._torch)
        for item in found:
            _require_restorable(item)
            self._save_generator(item)
        if self._torch:
            self._save_objects(found)
            self._save_weights(found)
            self._copy_tensors()

    def _save_generator(self, item: Any) -> None:
        if type(item) is random.Random:
            self._undo_draws.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, BitGenerator):
            self._undo_draws.append(partial(setattr, item, "state", item.state))
        elif isinstance(item, RandomState):
            self._undo_draws.append(partial(item.set_state, item.get_state(legacy=False)))
        elif self._torch and isinstance(item, self._torch.Generator):
            self._undo_draws.append(partial(item.set_state, item.get_state()))

    def _save_objects(self, found: list[Any]) -> None:
        torch = self._torch
        if torch.cuda.is_available():
            self._undo_draws.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        for item in found:
            if _has_state(type(item)):
                self._save(vars(item))
            if isinstance(item, torch.jit.ScriptModule):  # it keeps its buffers in C++
                self._save(list(item.buffers()))
            if isinstance(item, torch.optim.Optimizer):
                self.has_optimizer = True
                for state in item.state.values():  # which may hold objects, such as GaLore's projections
                    self._save([getattr(value, "__dict__", None) for value in _values(state)])

    def _save_weights(self, found: list[Any]) -> None:
        """A loose tensor that has a weight's shape may be its moving average, so it is saved too."""
        tensors = [item for item in found if self._has_values(item)]
        for tensor in tensors:
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, self._torch.nn.Parameter)):
                self._weights.append((tensor, tensor.requires_grad, self._save(tensor.grad)))
        shapes = {weight.shape for weight, _, _ in self._weights}
        for tensor in tensors:
            if tensor.shape in shapes:
                self._save(tensor)

    def _has_values(self, item: Any) -> bool:
        """Whether it is a tensor, and not one of the stand-ins that torch.compile traces with."""
        is_tensor = issubclass(type(item), self._torch.Tensor)
        return is_tensor and not (item.is_meta or item.is_nested or self._torch._subclasses.fake_tensor.is_fake(item))

    def _save(self, value: Any) -> Any:
        """Return what stands for the value in the copy of its container."""
        if self._has_values(value):
            self._tensors[id(value)] = value
            return TensorId(id(value))
        if type(value) is tuple:
            self._save(list(value))
        elif type(value) in CONTAINERS and id(value) not in self._copies:
            copied: list[Any] = []
            self._copies[id(value)] = value, (list(value) if isinstance(value, dict) else None, copied)
            copied += map(self._save, _values(value))
        return value

    def _copy_tensors(self) -> None:
        size = sum(tensor.nbytes for tensor in self._tensors.values() if tensor.layout == self._torch.strided)
        if size > psutil.virtual_memory().available:
            raise _cannot_restore(f"the host has too little free memory for a copy of {format_size(size)}")
        self._tensors = {key: SavedTensor(tensor) for key, tensor in self._tensors.items()}

    def restore(self, empty_cache: Callable[[], object]) -> None:
        """`empty_cache` runs before any tensor is made again, which would otherwise split a large cached segment."""
        tensors = {key: saved.alive() for key, saved in self._tensors.items()}  # keeps the gradients that survived
        for weight, _, _ in self._weights:
            weight.grad = None
        empty_cache()
        tensors = {key: saved.restore() for key, saved in self._tensors.items()}

        def original(value: Any) -> Any:
            return tensors[value] if type(value) is TensorId else value

        for container, (keys, copied) in self._copies.values():
            container.clear()
            if keys is None:
                container.extend(map(original, copied))
            else:
                container.update(zip(keys, map(original, copied), strict=True))
        for weight, requires_grad, gradient in self._weights:
            weight.requires_grad = requires_grad
            weight.grad = original(gradient)
        for undo in self._undo_draws:
            undo()


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _has_state(kind: type) -> bool:
    """Whether it is the type of a module, optimizer, scheduler, loss scaler, moving average or the like."""
    return getattr_static(kind, "load_state_dict", None) is not None


def _find(torch: Any) -> list[Any]:
    """Every random generator, every tensor and every object that has state."""
    types: tuple[type, ...] = random.Random, BitGenerator, RandomState
    gc.collect()
    objects = gc.get_objects()
    if torch:
        types += torch.Tensor, torch.Generator
        generator = torch.Generator  # the collector does not list these, as they hold no other object
        objects += {item for item in gc.get_referents(*objects) if type(item) is generator}
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, types) or _has_state(kind)}
    return [item for item in objects if type(item) in wanted]


def _require_restorable(item: Any) -> None:
    names = {kind.__name__ for kind in type(item).__mro__}
    for name in names & DISTRIBUTED:
        raise _cannot_restore(f"this process has a {name}, whose state it cannot put back")
    if getattr_static(item, "is_paged", False) is True:
        raise _cannot_restore("this process has a paged optimizer, whose state it cannot put back")
    if "UninitializedTensorMixin" in names:
        raise _cannot_restore("a lazy module has no weights yet, so run it once first")


def _cannot_restore(reason: str) -> InputError:
    return InputError(
        f"fit did not run the job, as it could not undo the training: {reason}. "
        "`gpumemlab fit --from` predicts the batch size from snapshots of two small batches, and runs nothing"
    )
