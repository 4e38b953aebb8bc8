"""Plots and overlays."""

from functools import cache

import pytest
from matplotlib.colors import to_hex
from support import DATA, TESTS

import gpumemlab
from gpumemlab.device.devices import SIMULATED
from gpumemlab.experiments import NAMES, find
from gpumemlab.experiments.overlay import MAX_RUNS, overlay
from gpumemlab.experiments.result import Result, measure
from gpumemlab.plots.marks import finish
from gpumemlab.plots.style import Picture
from gpumemlab.results.results import Bundle

RTX = "sim:rtx2070-windows"


@cache
def run(name, device="sim:h100", **values):
    return measure(find(name), device, values)


def legend_of(picture):
    return [" ".join(text.get_text().split()) for text in picture.axes[0].get_legend().get_texts()]


def covers_the_plot(picture, artist):
    picture.png()
    return artist.get_window_extent().overlaps(picture.axes[0].get_window_extent())


@pytest.mark.parametrize("name", NAMES)
def test_an_overlay_tells_its_runs_apart_and_covers_no_point(name):
    picture = overlay(name, [("$same^$", run(name).bundle())] * 2)
    labels = legend_of(picture)
    labels = [label for label in labels if label != "no waste"]
    assert all("$same^$ (simulated)" in label for label in labels) and len(set(labels)) == len(labels) >= 2
    assert picture.alt and not covers_the_plot(picture, picture.axes[0].get_legend())


def test_an_overlay_has_a_line_for_each_allocator_and_run():
    bundle = run("allocation-sweep", sizes="400, 3 MiB", allocators="malloc, async, cupy-pool").bundle()
    picture = overlay("allocation-sweep", [("a", bundle), ("b", bundle)])
    assert [label.partition(":")[0] for label in legend_of(picture)[:6]] == ["malloc", "async", "cupy-pool"] * 2
    malloc_a, _, _, malloc_b, *_ = picture.axes[0].lines
    assert malloc_a.get_markersize() < malloc_b.get_markersize()  # or one would hide the other


def test_an_overlay_has_a_bar_for_each_run_and_names_the_run_of_its_title():
    runs = [(stack, run("launch-cost", stack=stack).bundle()) for stack in ("2 KiB", "8 KiB")]
    picture = overlay("launch-cost", runs)
    assert [len(bars) for bars in picture.axes[0].containers] == [6, 6] and picture.alt.startswith("2 KiB (simulated)")


def test_bars_are_labelled_in_the_unit_of_their_column():
    def labels(name, plot):
        return {text.get_text() for text in run(name).plot(plot).axes[0].texts}

    assert labels("decreasing-block", "stranded") == {"4.19 MiB", "2.19 MiB"}
    assert labels("device-heap", "limits") == {"6", "1", "0"} and "17%" in labels("device-heap", "usable-share")


def test_an_overlay_says_when_it_leaves_runs_out():
    runs = [(str(number), run("multi-gpu").bundle()) for number in range(MAX_RUNS + 1)]
    picture = overlay("multi-gpu", runs)
    assert len(legend_of(picture)) == MAX_RUNS and f"of {MAX_RUNS + 1} runs" in picture.get_supxlabel()


@pytest.mark.parametrize("device", SIMULATED)
def test_no_line_runs_through_the_close_up(device):
    picture = run("allocation-sweep", device).plot("staircase")
    picture.png()
    ax = picture.axes[0]
    (close_up,) = ax.child_axes
    paths = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
    assert paths and not any(path.intersects_bbox(close_up.get_tightbbox(), filled=False) for path in paths)


def test_a_long_title_is_wrapped_between_words():
    title = finish(Picture("").axes[0], f"{'x' * 50} with torch-expandable").get_title("left")
    assert title.splitlines() == [f"{'x' * 50} with", "torch-expandable"]


@pytest.mark.filterwarnings("error")
def test_many_starts_still_make_a_plot():
    picture = run("decreasing-block", starts=range(1 << 28, 1 << 33, 1 << 28)).plot("descent")
    assert picture.png() and legend_of(picture) == ["classic", "fill"] and len(picture.axes[0].lines) == 62


def test_waste_has_a_line_for_each_allocator_on_a_whole_scale():
    picture = run("allocation-sweep", RTX).plot("waste")
    low, high = picture.axes[0].get_ylim()
    assert legend_of(picture) == ["malloc", "managed"] and low <= 0 and high >= 1
    malloc, managed = picture.axes[0].lines
    assert malloc.get_markersize() < managed.get_markersize()  # or one would hide the other


def test_each_entry_of_a_legend_has_the_colour_of_all_its_bars():
    bars = run("fragmentation", RTX).plot("returned").axes[0].containers
    colours = {group.get_label(): {to_hex(bar.get_facecolor()) for bar in group} for group in bars}
    assert list(colours) == ["freed", "stranded", "returned"]
    assert all(len(own) == 1 for own in colours.values()) and len(set.union(*colours.values())) == 3


def test_a_column_that_was_not_measured_has_no_bars():
    result = gpumemlab.fragmentation(RTX, patterns="every-other")
    result.tables["outcome"]["stranded_bytes"] = None  # as in a result of format 1
    assert legend_of(result.plot("returned")) == ["freed", "returned"]


def test_a_result_that_is_not_ours_opens():
    ours = run("multi-gpu").bundle()
    theirs = Bundle(ours.record.model_copy(update={"experiment": "mine"}), ours.files)
    result = Result(theirs)
    assert result.plot().alt == ours.record.plots["matrix"] and len(result.tables["devices"]) == 1
    with pytest.raises(gpumemlab.InputError, match="did you mean 'matrix'"):
        result.show("matrx")


def test_stored_results_can_be_drawn_again():
    folders = [DATA / "format-1/result", *(TESTS.parent / "reports/runs").iterdir()]
    results = [gpumemlab.open_result(folder) for folder in folders]
    one_of_each = {result.record.experiment: result for result in results if result.status == "ok"}
    assert "fragmentation" in one_of_each
    for name, result in one_of_each.items():
        titles = [ax.get_title("left") for ax in result.plot().axes]
        if result.record.plots:
            assert len(titles) == len(result.record.plots)
        else:
            assert titles == ["Nothing to plot: the run saved none"]
        assert name not in NAMES or overlay(name, [("stored", result.bundle())])
