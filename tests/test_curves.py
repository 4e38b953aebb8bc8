"""A sweep's table and plots."""

import math
from itertools import pairwise

import pytest
from made_results import grid, save

import gpumemlab
from gpumemlab import InputError
from gpumemlab.plots.colours import ALLOCATOR_COLOURS


def lines(picture):
    return [[list(line.get_ydata()) for line in ax.lines] for ax in picture.axes]


def texts(picture):
    from matplotlib.text import Text

    return [" ".join(text.get_text().split()) for text in picture.findobj(Text)]


def test_two_axes_give_a_panel_for_each_value_and_a_line_for_each_gpu(tmp_path):
    grid(tmp_path)
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert curve.axes == ["size", "count"]
    assert [chart.title for chart in curve.charts] == [
        "cost rises with size: 1 KiB to 200 MiB",
        "cost rises with count: 1 KiB to 200 MiB",
    ]
    picture = curve.plot("cost_bytes", "size")
    assert curve.plot("cost", "size").alt == picture.alt
    assert [label.get_text() for label in picture.axes[-1].get_xticklabels()] == ["1 KiB", "64 KiB", "1 MiB"]
    assert lines(picture)[1] == [[10 << 10, 10 << 16, 10 << 20], [20 << 10, 20 << 16, 20 << 20]]
    assert {"count 10", "GPU B (simulated)", "mine · seed 7", "64 KiB"} <= set(texts(picture))
    assert "never move, so only the table has them: page." in repr(curve)
    assert lines(curve.plot("page_bytes"))[0][0] == [4096] * 3


def test_values_near_and_far_are_evenly_spaced(tmp_path):
    for n in 0, 1_000_000, 1_000_001:
        save(tmp_path, parameters={"n": n}, findings={"x": n})
    (ax,) = gpumemlab.curves(tmp_path)["mine"].plot().axes
    first, middle, last = (ax.transData.transform((n, 0))[0] for n in ax.get_xticks())
    assert middle - first == pytest.approx(last - middle) and last > first


def test_the_table_has_a_row_for_each_gpu_and_setting(tmp_path):
    grid(tmp_path)
    table = gpumemlab.curves(tmp_path)["mine"].table
    assert list(table) == ["gpu", "origin", "size", "count", "cost_bytes", "page_bytes", "note", "status", "run"]
    assert len(table) == 18 and list(table.cost_bytes[:3]) == [1024, 2048, 10240]


def test_a_failed_run_hides_no_figure_and_leaves_a_gap_where_there_is_none(tmp_path):
    for n, status, day in (1, "ok", 1), (1, "failed", 2), (2, "failed", 1), (3, "ok", 1), (3, "ok", 2):
        save(tmp_path, parameters={"n": n}, findings={"x": 10 * n + day}, status=status, started=f"2030-01-0{day}")
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert list(curve.table.status) == ["ok", "failed", "ok"]
    first, gap, last = lines(curve.plot())[0][0]
    assert (first, last) == (11, 32) and math.isnan(gap) and "not drawn: 1 run" in repr(curve)


def test_an_edited_notebook_has_a_curve_of_its_own(tmp_path):
    for notebook, started in ("aaaaaaaa", "2030"), ("bbbbbbbb", "2031"):
        for n in 1, 2:
            found = {"findings": {"x": int(started) + n}, "notebook": notebook, "started": started}
            save(tmp_path, parameters={"n": n}, **found)
    found = {name: list(curve.table.x) for name, curve in gpumemlab.curves(tmp_path).items()}
    assert found == {"mine": [2032, 2033], "mine (version aaaaaa)": [2031, 2032]}


def test_our_sizes_are_shown_as_sizes_but_not_those_of_a_namesake(tmp_path):
    for notebook in "", "abcdef":
        for size in 1024, 2048:
            save(tmp_path, "device-heap", parameters={"block_size": size}, findings={"x": size}, notebook=notebook)
    ours, theirs = gpumemlab.curves(tmp_path).values()
    assert "2 KiB" in texts(ours.plot()) and "2,048" in texts(theirs.plot())


@pytest.mark.parametrize(
    "values",
    [
        ["b", "a", "$x_{$"],
        [True, False],
        [None, 1],
        [0, 1, 1000],
        [-1.5, 2.5],
        [[1], [4]],
        [[1, 2], {"a": 1}],
        [1, 1.0],
    ],
)
@pytest.mark.parametrize("figures", [[0, 0, 0], [-5, -1, -3], [0.001, 0.5, 900.0], [1, 2, math.nan]])
def test_any_values_can_be_tabled_and_drawn(tmp_path, values, figures):
    for value, figure in zip(values, figures, strict=False):
        save(tmp_path, parameters={"gpu": value}, findings={"gpu": figure})
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert list(curve.table)[2:4] == ["parameters.gpu", "findings.gpu"] and len(curve.table) == len(values)
    drawn = [figure for figure in lines(curve.plot())[0][0] if not math.isnan(figure)]
    assert sorted(drawn) == sorted(figure for figure in figures[: len(values)] if not math.isnan(figure))
    assert curve.plot().png()


def test_parameters_that_move_together_give_only_a_table(tmp_path):
    for n in 1, 2:
        save(tmp_path, parameters={"a": n, "b": n}, findings={"x": n})
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert list(curve.table.x) == [1, 2] and "no line to draw" in repr(curve)
    with pytest.raises(InputError, match="did you mean 'a'"):
        curve.plot(axis="aa")


def test_labels_timeouts_and_new_parameters_are_no_axes(tmp_path):
    save(tmp_path, parameters={"n": 1, "label": "before", "timeout": 1})
    save(tmp_path, parameters={"n": 1, "label": "after", "timeout": 2, "added_later": 3})
    with pytest.raises(InputError, match="run a sweep"):
        gpumemlab.curves(tmp_path)


def test_many_gpus_share_a_line_only_where_they_agree(tmp_path):
    for number in range(20):
        for n in 1, 2:
            save(tmp_path, uuid=f"GPU-{number:08}", parameters={"n": n}, findings={"x": 9 if number == 7 else n})
    picture = gpumemlab.curves(tmp_path)["mine"].plot()
    assert lines(picture) == [[[1, 2], [9, 9]]]
    assert {"GPU A × 19 (measured)", "GPU A [GPU-00000007] (measured)"} <= set(texts(picture))


def test_a_run_outside_the_grid_breaks_no_line(tmp_path):
    for a, b in (1, 0), (3, 0), (2, 9):
        save(tmp_path, parameters={"a": a, "b": b}, findings={"x": a})
    assert lines(gpumemlab.curves(tmp_path)["mine"].plot(axis="a")) == [[[1, 3]]]


def legend(picture):
    return [text.get_text() for text in picture.legends[0].get_texts()]


def test_only_the_word_share_makes_a_percentage(tmp_path):
    for n in 1, 2:
        save(tmp_path, parameters={"n": n}, findings={"shared_mem_kib": 48.0 * n, "used_share": 0.25 * n})
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert [chart.title.partition(": ")[2] for chart in curve.charts] == ["48 to 96", "25% to 50%"]
    picture = curve.plot("shared_mem_kib")
    assert picture.png() and not any("%" in text for text in texts(picture))


def test_a_falling_curve_gives_its_range_in_order(tmp_path):
    for n in 1, 2, 4:
        save(tmp_path, parameters={"n": n}, findings={"cost_bytes": 4096 // n})
    assert gpumemlab.curves(tmp_path)["mine"].plot().alt == "cost falls with n: 4 KiB to 1 KiB"


def test_a_curve_counts_the_gpus_that_it_draws_and_bridges_no_point(tmp_path):
    for gpu, values in ("A", [1, 2, 3]), ("B", [1, 3]), ("C", [2]):
        for n in values:
            save(tmp_path, gpu=gpu, parameters={"n": n}, findings={"x": n})
    curve = gpumemlab.curves(tmp_path)["mine"]
    ((whole, (first, gap, last)),) = lines(curve.plot())
    assert whole == [1, 2, 3] and (first, last) == (1, 3) and math.isnan(gap)
    assert "2 simulated GPUs" in curve.introduction() and len(curve.table) == 6


def test_repeats_give_a_median_and_a_band(tmp_path):
    for n in 1, 2:
        for repeat, noise in enumerate([0, 9, 1]):
            save(tmp_path, parameters={"n": n, "seed": 5 + repeat}, findings={"x": 100 * n + noise}, repeat=repeat)
    save(tmp_path, parameters={"n": 2, "seed": 8}, findings={"x": 999}, repeat=3, status="failed")
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert curve.axes == ["n"] and lines(curve.plot()) == [[[101, 201]]]
    assert curve.table[["x", "x.low", "x.high", "repeats"]].values.tolist() == [[101, 100, 109, 3], [201, 200, 209, 3]]
    band = curve.plot().axes[0].collections[-1]
    assert {y for _, y in band.get_paths()[0].vertices} == {100, 109, 200, 209}


def test_a_move_within_the_band_is_no_trend(tmp_path):
    for n in 1, 2:
        for repeat in range(3):
            save(tmp_path, parameters={"n": n}, findings={"seconds": n + 10 * repeat}, repeat=repeat)
    assert "rises" not in repr(gpumemlab.curves(tmp_path)["mine"])


def test_repeats_alone_give_a_table(tmp_path):
    for repeat in range(3):
        save(tmp_path, findings={"x": repeat, "best": "ab"[repeat % 2]}, repeat=repeat)
    assert gpumemlab.curves(tmp_path)["mine"].table[["x", "x.high", "best"]].values.tolist() == [[1, 2, "varies"]]


@pytest.mark.parametrize("shape", ["allocator outside", "allocator inside", "an axis", "an axis and outside"])
def test_allocators_are_the_lines_of_one_plot(tmp_path, shape):
    for n in 1, 2:
        waste = {"torch": 10 * n, "slabs": n}
        if shape == "allocator outside":
            save(tmp_path, parameters={"n": n}, findings={name: {"waste": x} for name, x in waste.items()})
        elif shape == "allocator inside":
            save(tmp_path, parameters={"n": n}, findings={"waste": waste})
        else:
            for name, x in waste.items():
                findings = {"waste": x} if shape == "an axis" else {name: {"waste": x}}
                save(tmp_path, parameters={"n": n, "allocator": name}, findings=findings)
    curve = gpumemlab.curves(tmp_path)["mine"]
    picture = curve.plot("waste")
    assert len(curve.charts) == 1 and curve.plot().png() == picture.png()
    assert dict(zip(legend(picture), lines(picture)[0], strict=True)) == {"torch": [10, 20], "slabs": [1, 2]}
    colours = dict(zip(legend(picture), (line.get_color() for line in picture.axes[0].lines), strict=True))
    assert colours["torch"] == ALLOCATOR_COLOURS["torch"] and colours["slabs"] not in ALLOCATOR_COLOURS.values()


def test_a_sweep_over_allocators_alone_is_one_plot(tmp_path):
    for name, cost in ("async", 3), ("malloc", 1), ("torch", 2):
        save(tmp_path, parameters={"allocators": [name]}, findings={name: {"cost_bytes": cost}})
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert len(curve.charts) == 1 and lines(curve.plot()) == [[[3, 1, 2]]]
    assert [label.get_text() for label in curve.plot().axes[0].get_xticklabels()] == ["async", "malloc", "torch"]


def test_gpus_whose_lines_coincide_stay_visible(tmp_path):
    for gpu in "ABCD":
        for n in 1, 2:
            save(tmp_path, gpu=gpu, uuid=f"GPU-{gpu}", parameters={"n": n}, findings={"x": n})
    drawn = gpumemlab.curves(tmp_path)["mine"].plot().axes[0].lines
    assert len({line.get_color() for line in drawn}) == 4
    for under, over in pairwise(drawn):
        assert under.get_linewidth() > over.get_linewidth() and under.get_markersize() > over.get_markersize()


def test_times_are_shown_in_their_own_unit(tmp_path):
    for n, seconds in (1, 0.0745), (2, 3.33e-5):
        save(tmp_path, parameters={"n": n}, findings={"step_seconds": seconds})
    assert gpumemlab.curves(tmp_path)["mine"].plot().alt.endswith("74.5 ms to 33.3 µs")


def test_a_trend_of_one_allocator_is_not_claimed_for_all(tmp_path):
    for n in 1, 2:
        save(tmp_path, parameters={"n": n}, findings={"torch": {"waste": 10 * n}, "malloc": {"waste": 5}})
    curve = gpumemlab.curves(tmp_path)["mine"]
    assert "varies" in curve.plot("waste").alt and "rises" in curve.plot("torch.waste").alt


@pytest.mark.parametrize("values", [[2**60, 2**60 + 1], [0.1, 0.1 + 1e-12], [[[1, 2], [3]], [[1], [2, 3]]], [None, ""]])
def test_values_that_look_alike_are_not_taken_for_one(tmp_path, values):
    for number, value in enumerate(values):
        save(tmp_path, parameters={"share": value}, findings={"x": number})
    assert sorted(gpumemlab.curves(tmp_path)["mine"].table.x) == [0, 1]


def test_a_long_axis_labels_some_of_its_values_where_they_lie(tmp_path):
    for n in range(40):
        save(tmp_path, parameters={"n": 25 * n}, findings={"x": n})
    labels = gpumemlab.curves(tmp_path)["mine"].plot().axes[0].get_xticklabels()
    assert 5 < len(labels) <= 13 and all(int(label.get_text()) == 25 * label.get_position()[0] for label in labels)
