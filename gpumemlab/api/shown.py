"""How an answer shows itself in a notebook."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..views import markup

if TYPE_CHECKING:
    from pandas import DataFrame


class Shown:
    sentences: Callable[[], list[str]]
    listings: Callable[[], list[list[dict[str, Any]]]]

    def _figure(self) -> str:
        return ""

    @property
    def table(self) -> DataFrame:
        from pandas import DataFrame

        return DataFrame(self.listings()[0])

    def _repr_html_(self) -> str:
        tables = "".join(map(markup.table, self.listings()))
        return markup.Html(markup.paragraphs(self.sentences()) + self._figure() + tables)._repr_html_()
