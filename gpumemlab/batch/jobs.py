"""One run of one notebook on one device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..device.saving import new_record
from ..device.targets import Target
from ..results.results import Bundle
from .notebooks import Notebook


@dataclass(frozen=True)
class Job:
    notebook: Notebook
    target: Target
    given: dict[str, Any]  # the parameters that replace the notebook's own
    key: str = ""  # what a sweep knows it by

    @property
    def parameters(self) -> dict[str, Any]:
        return self.notebook.defaults | self.given

    def without_result(self, reason: str, status: str = "failed") -> Bundle:
        """The reason gets published, so it names no worker, address or folder."""
        record = new_record(
            self.notebook.name,
            self.target,
            {},
            question=self.notebook.question,
            notebook=self.notebook.digest,
            parameters=self.parameters,
            status=status,
            reason=reason,
            key=self.key,
        )
        return Bundle(record, {})
