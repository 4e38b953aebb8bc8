"""Numbers, lists and files as people type and save them."""

import gzip
import lzma
import tracemalloc
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from gpumemlab import InputError
from gpumemlab.model.reading import read_bytes, read_text, read_yaml
from gpumemlab.model.schema import Count, Listed, Schema, Size, as_list
from gpumemlab.model.sizes import MiB, exact_size, format_size, parse_count, parse_size, without_thousands
from gpumemlab.results.files import table_csv

SIZES = st.integers(0, 1 << 45) | st.sampled_from([MiB, MiB + 1, 1025, 1000 * MiB + 1, 3_686_400])


@given(SIZES)
def test_every_printed_size_is_read_back(size):
    assert parse_size(exact_size(size)) == parse_size(f"{size:,} B") == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


@given(st.lists(SIZES, min_size=1, max_size=4))
def test_every_printed_list_is_read_back(sizes):
    assert [parse_size(item) for item in as_list(", ".join(map(exact_size, sizes)))] == sizes


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("400,1024", ["400", "1024"]),
        ("[400,1GiB]", ["400", "1GiB"]),
        ("1KiB,2KiB", ["1KiB", "2KiB"]),
        ("1,048,576", ["1,048,576"]),
        ("128, 256", ["128", "256"]),
        ("3,686,400; 1 MiB", ["3,686,400", "1 MiB"]),
        ("['malloc','async']", ["malloc", "async"]),
    ],
)
def test_lists(text, items):
    assert as_list(text) == items


@pytest.mark.parametrize(
    "text", ["3,686,400", "1,500 MiB", "1,5 GiB", "64,128, 256", "1,048,576,2,097,152", "1 KiB, 90,5 GB"]
)
def test_a_comma_that_may_be_in_a_number_splits_nothing(text):
    with pytest.raises(InputError, match="one value or several"):
        as_list(text)


def test_numbers_between_spaces_are_not_joined_into_one():
    with pytest.raises(InputError, match="one value or several"):
        as_list("128 256 512")
    assert as_list("1 048 576, 400") == ["1 048 576", "400"]


@pytest.mark.parametrize(
    ("text", "count"), [("262,144", 262_144), ("1e3", 1000), ("1 000", 1000), ("1.000.000", 10**6), (8.0, 8)]
)
def test_counts(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["1.000", "1,5", "2.5", "1 KiB", True, [1], ""])
def test_a_doubtful_count_is_an_error(text):
    with pytest.raises(InputError):
        parse_count(text)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("{size: 4,096, count: 10,000,000}", {"size": "4,096", "count": "10,000,000"}),
        ("{size: 90,5 GB}", {"size": "90,5 GB"}),
        ("[1,048,576]", ["1,048,576"]),
        ("- a\n-\n- null\n- ''", ["a", None, ""]),
        ("[1,2,16]", ["1", "2", "16"]),
        ("[3,686,400 B, 1 MiB]", ["3,686,400 B", "1 MiB"]),
        ("[&a {x: 1}, &b {x: 2, y: 2}, {<<: [*a, *b]}]", [{"x": "1"}, {"x": "2", "y": "2"}, {"x": "1", "y": "2"}]),
        ("a:\nb: 010\nc: 1:30\nd: 1,000\ne: no", {"b": "010", "c": "1:30", "d": "1,000", "e": "no"}),
    ],
)
def test_yaml_keeps_numbers_whole(tmp_path, text, data):
    (tmp_path / "file.yml").write_text(text)
    assert read_yaml(tmp_path / "file.yml") == data


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{size: 1, count:3}", "line 1: 'count:3' has no value"),
        ("{size: 1 KiB, 1 MiB}", "'1 MiB' has no value"),
        ("a: 1\nb: [128,256]", "line 2: '128,256' could be one value or several"),
        ("a: 1\na: 2", "given twice"),
        ("a: !!python/name:os.system x", "tag"),
        ("- " * 100_000, "nest"),
        ("&a [*a]", "recursive"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_that_would_mislead_is_an_error(tmp_path, text, message):
    (tmp_path / "file.yml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "file.yml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_however_it_was_saved(tmp_path, encoding, pack):
    (tmp_path / "file").write_bytes(pack("Größe: 1 €\n".encode(encoding)))
    assert read_text(tmp_path / "file", MiB) == "Größe: 1 €\n"


def test_the_limit_counts_what_a_file_unpacks_to(tmp_path):
    (tmp_path / "file.gz").write_bytes(gzip.compress(bytes(2 * MiB)))
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        read_bytes(tmp_path / "file.gz", MiB)


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
@pytest.mark.parametrize("spoil", [lambda good: good[:-20], lambda good: good[:12] + b"\xff" * 9 + good[21:]])
def test_a_cut_or_damaged_archive_is_named(tmp_path, pack, spoil):
    (tmp_path / "file.gz").write_bytes(spoil(pack(bytes(range(256)) * 9)))
    with pytest.raises(InputError, match="cannot read .*file.gz"):
        read_bytes(tmp_path / "file.gz", MiB)


def test_a_table_is_written_by_key():
    rows = [{"a": 1, "b": 2}, {"b": 4, "a": 3, "=c": "=5"}]
    assert table_csv(rows, origin="measured") == b"a,b,'=c,origin\n1,2,,measured\n3,4,'=5,measured\n"


@pytest.mark.parametrize("text", ["1,048,576", "1.048.576", "1 048 576", "1'048'576", "1.048.576,00", "1,048,576.0"])
def test_thousands_separators_of_any_locale(text):
    assert without_thousands(text) == "1048576" and parse_size(text) == MiB


@pytest.mark.parametrize("text", ["1,5", "1,048.5", "1,048,57", "0.125", "1,048,576,0", "a"])
def test_other_text_keeps_its_marks(text):
    assert without_thousands(text) == text


def test_a_file_that_unpacks_past_its_limit_is_never_held_in_memory(tmp_path):
    (tmp_path / "file.gz").write_bytes(gzip.compress(bytes(16 * MiB), 1) * 20)
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit of 257 MiB"):
        read_bytes(tmp_path / "file.gz", 257 * MiB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * MiB


@pytest.mark.parametrize("item", ["- size: 1\n", "{size: 1}, "])
def test_yaml_with_too_many_items_is_not_parsed(tmp_path, item):
    (tmp_path / "file.yml").write_text("]\n" + item * 1_000_001)  # parsing it would give another error
    with pytest.raises(InputError, match="over the limit of 1,000,000"):
        read_yaml(tmp_path / "file.yml")


class Form(Schema):
    name: str
    count: Count = Field(default=1, ge=1, le=4_194_304)
    share: float = Field(default=0.5, gt=0, lt=1)
    mode: Literal["a", "b"] = "a"
    sizes: Annotated[list[Size], Listed] = Field(default=[1], min_length=1, max_length=2)
    fill: bool = False
    table: dict[str, int] = {}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"name": None}, "name: expected text, not None"),
        ({"count": 0}, "count: expected at least 1, not 0"),
        ({"count": "5,000,000"}, "count: expected at most 4,194,304"),
        ({"share": "half"}, "share: expected a number, not 'half'"),
        ({"share": "nan"}, "share: expected a number"),
        ({"share": 1}, "share: expected less than 1"),
        ({"mode": "c"}, "mode: expected 'a' or 'b', not 'c'"),
        ({"sizes": []}, "sizes: give at least 1"),
        ({"sizes": "1, 2, 3"}, "sizes: give at most 2"),
        ({"sizes": "1 MB, big"}, "sizes: cannot read the size 'big'"),
        ({"fill": "maybe"}, "fill: expected true or false"),
        ({"table": 3}, "table: expected keys and values"),
        ({"table": {"a": 1.5}}, "table: a: expected a whole number"),
        ({"cuont": 1}, "did you mean 'count'"),
    ],
)
def test_a_bad_value_is_named_in_our_own_words(values, message):
    with pytest.raises(InputError, match=message):
        Form.parse({"name": "x"} | values)
