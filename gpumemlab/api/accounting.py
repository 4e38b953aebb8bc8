"""`ledger`."""

from __future__ import annotations

from ..advice import ledger as advice
from ..devices.targets import resolve
from ..store.profiles import stored_profile
from ..views import markup
from .shown import Shown


class Ledger(advice.Ledger, Shown):
    def _figure(self) -> str:
        return markup.bar(self.parts) if self.parts else ""


def ledger(device: object = "auto") -> Ledger:
    """Where the GPU's memory is now, in parts that add up to its total. It creates no CUDA context."""
    gpu = resolve(device)
    stored = None if gpu.simulated else stored_profile(gpu.uuid, gpu.driver)
    return Ledger(gpu.name, gpu.simulated, *advice.take_ledger(gpu, stored))
