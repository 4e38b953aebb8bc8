"""How an answer shows itself: as text, in a notebook and as JSON."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from . import markup
from .rendering import Html
from .text import text_table

if TYPE_CHECKING:
    from pandas import DataFrame

Row = dict[str, Any]


class Answer(ABC):
    """Sentences with the verdict first, then text to paste, a figure and tables."""

    @abstractmethod
    def sentences(self) -> list[str]: ...

    def snippet(self) -> str:
        """Code or a command to paste."""
        return ""

    def figure(self) -> Html:
        """Shown only in a notebook."""
        return Html()

    def listings(self) -> list[list[Row]]:
        return []

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"summary": self.sentences()}

    @property
    def table(self) -> DataFrame:
        """The first listing."""
        from pandas import DataFrame

        return DataFrame(next(iter(self.listings()), []))

    def __repr__(self) -> str:
        parts = ["\n".join(self.sentences()), self.snippet(), *map(text_table, self.listings())]
        return "\n\n".join(part for part in parts if part)

    def _repr_html_(self) -> str:
        words = markup.paragraphs(self.sentences()), markup.code(self.snippet())
        return markup.joined(*words, self.figure(), *map(markup.table, self.listings()))._repr_html_()
