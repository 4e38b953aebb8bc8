"""The shape of an answer, and figures as people read them."""

import math

import pytest

from gpumemlab.plots.answer import Answer, Table
from gpumemlab.plots.colours import ALLOCATOR_COLOURS, colours_for
from gpumemlab.plots.text import cell

ROWS = [{"kind": "<b>weights", "size_bytes": 3 << 30, "share": 0.75}, {"kind": "rest", "size_bytes": 1 << 30}]


class Whole(Answer):
    def verdict(self):
        return ["VERDICT"]

    def tables(self):
        return [Table(ROWS, "TITLE", note="NOTE"), Table([], "EMPTY")]

    def advice(self):
        return ["ADVICE"]

    def snippet(self):
        return "SNIPPET"

    def caveats(self):
        return ["CAVEAT"]


@pytest.mark.parametrize("shown", [repr, Answer._repr_html_])
def test_text_and_html_have_the_same_parts_in_the_same_order(shown):
    text = shown(Whole())
    places = [text.index(part) for part in ("VERDICT", "TITLE", "3 GiB", "75%", "NOTE", "ADVICE", "SNIPPET", "CAVEAT")]
    assert places == sorted(places) and "EMPTY" not in text


def test_a_table_keeps_its_bytes_and_its_text_stays_text():
    assert list(Whole().table.size_bytes) == [3 << 30, 1 << 30] and "<b>weights" not in Whole().html()


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ("peak_bytes", 4_627_000_000, "4.31 GiB"),
        ("peak_bytes.torch", 1024, "1 KiB"),
        ("shared_mem_kib", 48.0, "48"),
        ("share_used", 0.9996, ">99.9%"),
        ("share", 0.004, "0.4%"),
        ("step_seconds", 0.0025, "2.5 ms"),
        ("microseconds", 2.5, "2.5"),
        ("uuid", math.nan, "–"),
        ("blocks", 262144, "262,144"),
    ],
)
def test_a_columns_name_gives_its_unit(column, value, text):
    assert cell(column, value) == text


def test_a_users_allocators_take_no_colour_of_ours():
    assert len(set(colours_for([*ALLOCATOR_COLOURS, "slabs", "arena"]).values())) == len(ALLOCATOR_COLOURS) + 2
