"""How an answer shows itself in a notebook."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from ..model.text import Described
from ..views import markup

if TYPE_CHECKING:
    from pandas import DataFrame


class Shown(Described):
    @abstractmethod
    def _figure(self) -> str: ...

    @property
    def table(self) -> DataFrame:
        from pandas import DataFrame

        return DataFrame(self.listings()[0])

    def _repr_html_(self) -> str:
        tables = "".join(map(markup.table, self.listings()))
        return markup.Html(markup.paragraphs(self.sentences()) + self._figure() + tables)._repr_html_()
