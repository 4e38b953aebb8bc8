"""After `fit`, training is bit-identical to never having called it. GPUMEMLAB_TEST_DEVICE=cuda runs these on a GPU."""

import copy
import gc
import os
import random
from types import SimpleNamespace

import numpy
import psutil
import pytest

import gpumemlab

torch = pytest.importorskip("torch")
DEVICE = os.environ.get("GPUMEMLAB_TEST_DEVICE", "cpu")
LIMIT = 20


class KeepsGroups(torch.optim.Optimizer):
    """As Prodigy and schedule-free do, it keeps state in `param_groups`; and it replaces its tensors."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0, "history": []})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            group["history"].append(group["lr"])
            for weight in group["params"]:
                state = self.state[weight]
                state["mean"] = 0.9 * state.get("mean", 0) + weight.grad
                helper = state.setdefault("helper", SimpleNamespace(total=0))
                helper.total = helper.total + weight.grad.abs().sum()
                weight.data = weight.data - group["lr"] / len(group["history"]) * state["mean"] / helper.total


class Job:
    """It draws on every kind of generator, and above LIMIT runs out of memory at `fails_in`."""

    def __init__(self, optimizer=torch.optim.AdamW, fails_in="forward"):
        torch.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        self.numpy_generator, self.torch_generator = numpy.random.default_rng(0), torch.Generator().manual_seed(1)
        layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
        self.model = torch.nn.Sequential(*layers).to(DEVICE)
        self.model.register_buffer("expanded", torch.ones(1, device=DEVICE).expand(3, 3))
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.averages = [weight.detach().clone() for weight in self.model.parameters()]
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, 30, cycle_momentum=False)
        self.scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
        self.forward, self.fails_in = self.model, fails_in

    def may_fail(self, place, n):
        if n > LIMIT and place == self.fails_in:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def step(self, n):
        noise = random.random() + numpy.random.randn() + self.numpy_generator.random()
        inputs = torch.randn(n + 1, 6, generator=self.torch_generator) + torch.rand(6) + noise
        loss = self.forward(inputs.to(DEVICE)).square().mean()
        self.may_fail("forward", n)
        self.scaler.scale(loss).backward()  # onto the last step's gradients
        self.scaler.unscale_(self.optimizer)
        self.may_fail("unscale", n)
        self.scaler.step(self.optimizer)
        self.may_fail("step", n)
        self.scaler.update()
        self.scheduler.step()
        with torch.no_grad():
            for weight, follower, average in zip(self.model.parameters(), self.teacher.parameters(), self.averages):  # noqa: B905
                follower.lerp_(weight, 0.1)
                average.lerp_(weight, 0.2)
                weight.grad = weight.grad / 2

    def train(self, steps):
        for _ in range(steps):
            self.step(4)

    def state(self):
        parts = self.model, self.teacher, self.optimizer, self.scheduler, self.scaler
        gradients = [weight.grad for weight in self.model.parameters()]
        return plain([[part.state_dict() for part in parts], gradients, self.averages])


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, SimpleNamespace):
        return plain(vars(value))
    return [plain(item) for item in value] if isinstance(value, list) else value


def fit(job, **options):
    return gpumemlab.fit(job, quiet=True, allow_fill=True, **options)


def trained(steps, **options):
    job = Job(**options)
    job.train(steps)
    return job.state()


@pytest.mark.parametrize(
    ("earlier_steps", "optimizer", "fails_in"),
    [
        (0, torch.optim.AdamW, "unscale"),
        (3, torch.optim.AdamW, "step"),
        (0, KeepsGroups, "forward"),
        (3, KeepsGroups, "unscale"),
    ],
)
def test_training_goes_on_as_if_fit_had_not_been_called(earlier_steps, optimizer, fails_in):
    expected = trained(earlier_steps + 3, optimizer=optimizer)
    job = Job(optimizer, fails_in)
    job.train(earlier_steps)
    before = job.state()
    assert fit(job.step).n == LIMIT
    assert job.state() == before
    job.train(3)
    assert job.state() == expected


def test_training_is_undone_after_any_other_error():
    expected, job = trained(2), Job()

    def interrupted(n):
        job.step(n)
        job.model.eval().requires_grad_(False)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(interrupted)
    job.train(2)
    assert job.state() == expected


def test_a_gradient_that_the_job_drops_is_not_kept_alive():
    job = Job()
    job.train(1)
    gradient, alive = torch.utils.weak.TensorWeakRef(job.model[0].weight.grad), []
    fit(lambda n: (job.optimizer.zero_grad(), alive.append(gradient() is not None)), most=1)
    assert not any(alive) and job.model[0].weight.grad is not None


def test_a_weight_that_is_trained_by_hand_is_put_back():
    weight = torch.ones(3, requires_grad=True, device=DEVICE)

    def step(n):
        (n * weight).sum().backward()
        weight.data -= weight.grad

    fit(step, most=4)
    assert weight.tolist() == [1, 1, 1] and weight.grad is None


def test_an_optimizer_that_the_job_makes_and_keeps_is_as_new():
    job, made = Job(), []

    def step(n):
        if not made:
            made.append(KeepsGroups(job.model.parameters(), 0.1))
        job.model(torch.ones(2, 6, device=DEVICE)).sum().backward()
        made[0].step()

    fit(step, most=2)
    assert not made[0].state and made[0].param_groups[0]["k"] == 0


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_compiled_models_are_put_back():
    job = Job()
    scripted = torch.jit.script(torch.nn.BatchNorm1d(6))
    job.forward = torch.compile(job.model, backend="aot_eager")
    job.train(1)
    before = job.state()
    fit(lambda n: (job.step(n), scripted(torch.randn(2, 6))), most=8)
    assert job.state() == before and scripted.num_batches_tracked == 0


class Paged(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.is_paged = True


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.parallel.DistributedDataParallel.__new__(torch.nn.parallel.DistributedDataParallel),
        lambda: Paged(torch.nn.Linear(1, 1).parameters()),
        lambda: torch.nn.LazyLinear(1),
    ],
    ids=["DDP", "paged", "lazy"],
)
def test_what_cannot_be_put_back_is_not_run(make):
    kept, calls = [make()], []
    with pytest.raises(gpumemlab.InputError, match="fit --from"):
        fit(calls.append)
    assert not calls
    kept.clear()
    gc.collect()


def test_a_copy_that_the_host_cannot_hold_is_not_made(monkeypatch):
    job = Job()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(gpumemlab.InputError, match="too little free memory"):
        fit(job.step)
