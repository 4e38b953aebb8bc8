"""The shape of every answer, which shows itself as text, in a notebook and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

from . import markup
from .markup import Html
from .text import Row, Table

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["Answer", "DataAnswer", "Row", "Table"]


class Answer:
    """An answer's parts, in the order in which they are shown. A subclass gives those that it has."""

    notes: Any = ()  # sentences on what was assumed or left out
    json_keys: ClassVar[tuple[str, ...]] = ("summary",)  # the attributes that `--json` prints

    def verdict(self) -> list[str]:
        """The answer itself, in the first sentence, and what must be read with it."""
        return []

    def figure(self) -> Html:
        """A plot or bar, which only HTML shows."""
        return Html()

    def tables(self) -> list[Table]:
        """The figures that explain the verdict."""
        return []

    def advice(self) -> list[str]:
        """What to do."""
        return []

    def snippet(self) -> str:
        """Code or a command to paste."""
        return ""

    def caveats(self) -> list[str]:
        """The limits of the evidence."""
        return list(self.notes)

    @property
    def summary(self) -> list[str]:
        """All the prose."""
        return [*self.verdict(), *self.advice(), *self.caveats()]

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.json_keys}

    @property
    def table(self) -> DataFrame:
        """The rows of the first table, with sizes in bytes."""
        from pandas import DataFrame

        return DataFrame(next((table.rows for table in self.tables()), []))

    def html(self) -> Html:
        """The whole answer, to put in a page or in another answer."""
        return markup.joined(
            markup.paragraphs(self.verdict()),
            self.figure(),
            *map(markup.table, self.tables()),
            markup.paragraphs(self.advice()),
            markup.code(self.snippet()),
            markup.paragraphs(self.caveats()),
        )

    def _repr_html_(self) -> str:
        return self.html()._repr_html_()

    def __repr__(self) -> str:
        lines = "\n".join
        parts = [
            lines(self.verdict()),
            *map(str, self.tables()),
            lines(self.advice()),
            self.snippet(),
            lines(self.caveats()),
        ]
        return "\n\n".join(filter(None, parts))


class DataAnswer(Answer):
    """An answer that is a data class, and whose fields are what `--json` prints."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[call-overload]
