"""The page map, against the model, the fragmentation experiment and recorded jobs."""

import re
from dataclasses import replace
from importlib.resources import files

import numpy
import pandas
import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumemlab
from gpumemlab.model.layout import Layout, Ranges
from gpumemlab.model.replay import replay
from gpumemlab.model.sizes import GiB, MiB, TiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.plots.pages import PageMap
from gpumemlab.programs.analyse.page_map import source_of
from gpumemlab.widgets.page_map import PageView, sources_of

DIED = files("gpumemlab") / "samples" / "fragmented.pickle.gz"


def text(widget):
    return " ".join(BeautifulSoup(widget.value, "html.parser").get_text(" ").split())


def live(source, **options):
    return gpumemlab.page_map(source, device="sim:h100", static=False, **options)


def held_once_emptied(trace, events, allocator, profile):
    start = Trace()
    for op, name, size in list(trace.rows())[:events]:
        start.allocate(name, size) if op == "alloc" else start.free(name)
    start.trims.append(events)
    start.allocate("nothing", 0)  # an event after the trim, at which to read
    return replay(start, profile.allocators, allocator).used[-1]


@pytest.mark.parametrize("device", ["sim:h100", "sim:gtx690-windows", "sim:rtx2070-windows"])
@settings(max_examples=15)
@given(seed=st.integers(0, 999), event=st.integers(0, 199))
def test_stranded_is_what_an_emptied_pool_holds_beyond_the_live_blocks(device, seed, event):
    trace, profile = random_trace(seed, 200, 30 * MiB, GiB // 2), gpumemlab.profile(device)
    for allocator in profile.allocators:
        priced = gpumemlab.cost(trace, allocator, device)
        emptied, requested = held_once_emptied(trace, event + 1, allocator, profile), priced.requested[event]
        expected = {"allocated": requested, "stranded": emptied - requested, "cached": priced.used[event] - emptied}
        assert PageView(source_of(priced), event).parts == expected, allocator


@pytest.mark.parametrize(
    ("device", "block_size"), [("sim:h100", "256 KiB"), ("sim:h100", "3 MiB + 1 B"), ("sim:gtx690-windows", "700 KiB")]
)
def test_the_map_of_a_fragmentation_result_ends_at_its_findings(device, block_size):
    result = gpumemlab.fragmentation(device, block_size=block_size)
    outcomes = result.tables["outcome"].to_dict("records")
    assert len(outcomes) == 4 * len(gpumemlab.profile(device).allocators)
    for source, outcome in zip(sources_of(result, None), outcomes, strict=True):
        measured = [outcome[f"{name}_bytes"] for name in ("live", "stranded", "cached")]
        assert list(PageView(source, source.first_event).parts.values()) == measured, (source.allocator, source.subject)


def test_a_page_keeps_its_number_and_any_page_tells_what_pins_it():
    rows = [("alloc", f"<{n}>", MiB + 1) for n in range(12)] + [("free", f"<{n}>") for n in range(0, 12, 2)]
    view = live(rows)
    event, page = view.amounts

    def blocks_listed():
        """In the chosen page, and among those that strand the most."""
        _, in_page, worst = re.split("kept reserved by|No block keeps|The blocks that strand", text(view.face))
        return re.findall(r"<(\d+)> \d+ 1 MiB \+ 1 B", in_page), worst.count(">")

    listed = {}
    for event.box.value in "12", "18":
        for page.box.value in map(str, range(12)):
            listed[event.value, page.value] = blocks_listed()
    before, after = ([listed[when, number][0] for number in range(12)] for when in (12, 18))
    assert sorted(int(block) for (block,) in before) == list(range(12))
    assert after == [[block] if int(block) % 2 else [] for (block,) in before]
    assert (listed[12, 0][1], listed[18, 0][1]) == (8, 6)


def test_where_addresses_are_never_reused_only_the_reserved_pages_are_drawn():
    starts, born = numpy.arange(1000) * 4 * MiB, numpy.arange(1000)
    segments = Ranges(starts, numpy.full(1000, 2 * MiB), born, numpy.minimum(born + 2, 1000))
    layout = Layout(replace(segments, sizes=segments.sizes // 2), segments, 2 * MiB)
    tiles = PageMap(layout, 2 * MiB, 1000, peak_bytes=4 * MiB).tiles(layout.after(500), most=640)
    assert tiles.borders[:-1].tolist() == [499, 500] and tiles.levels.tolist() == [[0.5, 1, 1]] * 2


def test_the_event_box_reads_thousands():
    view = live([400] * 1500)
    view.amounts[0].box.value = "1,200"
    assert "After event 1,200 of 1,500" in text(view.face)
    view.amounts[0].box.value = "1,501"
    assert "at most 1,500" in text(view.amounts[0].error)


def test_every_form_of_a_trace_gives_one_map(tmp_path):
    with gpumemlab.gpu("sim:h100") as gpu:
        gpu.allocate(400)
        gpu.allocate(3 * MiB)
    table = pandas.DataFrame({"op": "alloc", "id": [0, 1], "size": [400, 3 * MiB]})
    table.to_csv(tmp_path / "t.csv", index=False)
    for source in gpu.trace, table, [400, "3 MiB"], tmp_path / "t.csv", gpumemlab.cost(table, device="sim:h100"):
        assert "allocated 3,146,128 B ■ stranded 3,145,328 B" in text(live(source).face)


def test_a_job_that_died_names_the_lines_that_pin_its_pages():
    priced = gpumemlab.cost(DIED)
    last = priced.trace.failures[-1].event - 1
    waste = priced.waste_after(last)
    worst = waste.by_line()[0]
    view = gpumemlab.page_map(priced, static=False)
    assert view.amounts[0].value == last + 1 and worst["where"] in text(view.face)
    stranded = sum(waste.parts[name] for name in ("rounding", "page_tails", "stranded_gaps"))
    assert f"stranded {stranded:,} B" in text(view.face)
    (worst_block, *_) = PageView(source_of(priced), last).tables()[1].rows
    view.amounts[1].box.value = str(worst_block["page"])
    assert re.search(r"kept reserved by 1 block [a-z ]+ 0x\w+ jobs.py:101", text(view.face))
    still = gpumemlab.page_map(DIED, static=True)
    assert worst["where"] in repr(still) and worst["where"] in still._repr_html_() and still.png()


def test_a_job_opens_before_its_failed_allocation_and_not_with_what_it_freed_afterwards():
    trace = Trace()
    trace.allocate("kept", 400 * MiB)
    trace.allocate("temporary", 400 * MiB)
    trace.fail(300 * MiB)
    trace.free("temporary")  # as the exception unwinds
    view = live(trace, allocator="torch")
    assert view.amounts[0].value == 2 and "cached" not in text(view.face)


def test_the_sample_that_died_shows_less_cache_than_it_asked_for():
    job = gpumemlab.cost(DIED)
    assert gpumemlab.page_map(job, static=True).view.parts["cached"] < job.trace.failures[-1].size


def test_an_allocator_that_was_not_measured_leaves_the_choice_and_a_misspelt_one_is_an_error():
    result = gpumemlab.fragmentation("sim:h100", allocators="malloc, async", patterns="churn")
    assert [len(sources_of(result, name)) for name in ("Async", "torch", None)] == [1, 2, 2]
    with pytest.raises(gpumemlab.InputError, match="did you mean 'malloc'"):
        gpumemlab.page_map(result, "maloc")


def test_a_map_says_where_the_measurement_does_not_confirm_it():
    class Hoarder(gpumemlab.Allocator):
        name = "hoarder"

        def allocate(self, size):
            return self.gpu.allocate(size).address

        def free(self, address):
            pass

    result = gpumemlab.fragmentation("sim:h100", allocators=["malloc", Hoarder], patterns="whole-pages")
    assert {source.allocator: bool(source.notes) for source in sources_of(result, None)} == {
        "malloc": False,
        "hoarder": True,
    }


def test_another_pattern_can_be_chosen():
    view = gpumemlab.page_map(gpumemlab.fragmentation("sim:h100", allocators="malloc"), static=False)
    assert view.titles[:2] == ("malloc, every-other", "malloc, whole-pages") and view.selected_index == 0
    first, second = (text(sliders.face) for sliders in view.children[:2])
    assert "every-other" in first and "stranded 33,554,432 B" in first
    assert "whole-pages" in second and "■ stranded" not in second


def test_the_map_of_a_pattern_that_frees_everything_ends_after_its_last_free():
    def tidy(gpu):
        gpu.free([gpu.allocate(MiB) for _ in range(3)])

    (source,) = sources_of(gpumemlab.fragmentation("sim:h100", allocators="malloc", patterns=[tidy]), None)
    assert (source.pages.events, source.notes) == (6, []) and not any(PageView(source, 5).parts.values())


def test_a_trace_with_several_allocators_leaves_out_host_memory():
    trace = Trace()
    for allocator in "malloc", "async", "pinned", "torch":
        trace.allocate(allocator, MiB, allocator=allocator)
    view = PageView(source_of(gpumemlab.cost(trace, device="sim:h100")), 3)
    assert view.parts == {"allocated": 3 * MiB, "stranded": (1 + 31 + 1) * MiB, "cached": 0}


def test_terabytes_and_nothing_at_all():
    assert "100 TiB reserved" in text(live([100 * TiB]).face)
    view = live([("alloc", "a", 8), ("free", "a")])
    view.amounts[0].box.value = "2"
    assert " 0 B reserved" in text(view.face) and "No block keeps page 0" in text(view.face)
    empty = Trace()
    empty.allocate("a", 0)
    with pytest.raises(gpumemlab.InputError, match="allocates nothing"):
        live(empty)
