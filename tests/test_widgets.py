"""The Python side of the explorers and what-if views."""

import shlex

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from support import H100, cli

import gpumemlab
from gpumemlab.batch.sweep_file import Grid
from gpumemlab.device.devices import SIMULATED, resolve
from gpumemlab.experiments import NAMES, find
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.results.results import read_all
from gpumemlab.widgets.form import how_to_repeat, typed


def text(shown):
    return " ".join(BeautifulSoup(getattr(shown, "value", shown), "html.parser").text.split())


def run(explorer):
    explorer.run.click()
    explorer.thread.join()
    assert text(explorer.status) == "done"


def changes(form):
    return typed(form.parameters, only_changed=True)


def printed(html):
    """The command and the sweep file."""
    return [block.text for block in BeautifulSoup(html, "html.parser").find_all("pre")[:2]]


@pytest.mark.parametrize("name", NAMES)
def test_an_explorer_runs_overlays_and_names_all_that_it_saves(name, tmp_path):
    explorer = gpumemlab.explore(name, "sim:h100", tmp_path, static=False)
    assert changes(explorer.form) == {} and explorer.save.disabled
    run(explorer)
    explorer.form.controls["label"].value = "<b>second</b>"
    pictures = explorer.result.value.count("<img")
    run(explorer)
    assert explorer.result.value.count("<img") == pictures + 1
    assert "<b>second" not in explorer.result.value
    explorer.save.click()
    folders = list(tmp_path.iterdir())
    assert len(folders) == len(gpumemlab.load_results(tmp_path)["runs"]) == 2
    assert all(str(folder) in text(explorer.saved) for folder in folders) and explorer.save.disabled


def test_a_run_that_cannot_be_saved_is_kept(tmp_path):
    out = tmp_path / "taken"
    out.write_text("")
    explorer = gpumemlab.explore("multi-gpu", "sim:gtx690-sli", out, static=False)
    run(explorer)
    explorer.save.click()
    assert "Run 1 is not saved" in text(explorer.saved) and "it is a file" in text(explorer.saved)
    out.unlink()
    explorer.save.click()
    assert "Run 1 is saved" in text(explorer.saved) and len(list(out.iterdir())) == 1


def test_an_explorer_starts_from_the_values_it_is_given():
    values = {"allocators": "async", "patterns": "churn", "block_size": "1 MiB + 1 B", "timeout": 12345.678}
    form = gpumemlab.explore("fragmentation", "sim:h200", static=False, **values).form
    assert (form.device, form.parameters) == ("sim:h200", find("fragmentation").parse(values))
    tabs = gpumemlab.explore(static=False, threads="1,200", label="mine").children
    assert changes(tabs[NAMES.index("device-heap")].form) == {"label": "mine", "threads": "1200"}
    assert changes(tabs[0].form) == {"label": "mine"}
    with pytest.raises(gpumemlab.InputError, match="did you mean 'threads'"):
        gpumemlab.explore("device-heap", thread=4)


def test_the_allocators_of_the_device_are_offered_and_the_choice_stays():
    explorer = gpumemlab.explore(
        "fragmentation", "sim:h100", static=False, allocators="malloc, async", patterns="churn"
    )
    device, allocators = explorer.form.controls["device"], explorer.form.controls["allocators"]
    assert set(H100.allocators) <= set(allocators.options)
    device.value = "sim:rtx2070-windows"
    assert set(allocators.options) == {"malloc", "managed", "async"}
    run(explorer)
    assert "Skipped async" in text(explorer.result)
    device.value = "sim:h200"
    assert changes(explorer.form)["allocators"] == "malloc, async"
    allocators.value = ["malloc"]
    device.value = "sim:rtx2070-windows"
    assert "async" not in allocators.options


def test_an_explorer_measures_an_allocator_of_your_own():
    class Direct(gpumemlab.Allocator):
        name = "direct"

        def allocate(self, size):
            block = self.gpu.allocate(size)
            vars(self).setdefault("blocks", {})[block.address] = block
            return block.address

        def free(self, address):
            self.gpu.free(self.blocks.pop(address))

    explorer = gpumemlab.explore("fragmentation", "sim:h100", static=False, allocators=[Direct], patterns="churn")
    explorer.form.controls["device"].value = "sim:h200"
    run(explorer)
    (result,) = explorer.runs.values()
    assert "direct" in result.findings and "No command repeats" in text(explorer.result)


@pytest.mark.parametrize(("name", "typed"), [("timeout", "soon"), ("timeout", "-1"), ("threads", "0")])
def test_an_error_is_in_our_words(name, typed):
    form = gpumemlab.explore("device-heap", "sim:h100", static=False).form
    form.controls[name].value = typed
    assert form.parameters is None and typed in text(form.messages[name]) and "Input" not in text(form.messages[name])


def test_each_step_of_a_slider_reaches_another_value():
    count = gpumemlab.what_if_request("sim:h100", count=1, static=False).amounts[1]
    seen = []
    for step in [1] * 8 + [-1] * 8:
        count.slider.value += step
        seen.append(count.value)
    assert seen == [2, 3, 4, 5, 6, 7, 8, 10, 8, 7, 6, 5, 4, 3, 2, 1] and count.box.value == "1"


def test_an_error_shows_beside_its_control():
    explorer = gpumemlab.explore("device-heap", "sim:h100", static=False)
    control, message = explorer.form.controls["block_size"], explorer.form.messages["block_size"]
    control.value = "lots"
    assert text(message).startswith("cannot read the size 'lots'") and explorer.run.disabled
    control.value = ""
    assert changes(explorer.form) == {} and not explorer.run.disabled


def test_the_command_and_the_sweep_file_repeat_the_result_and_not_the_form(tmp_path):
    values = {"sizes": [128, 256], "allocators": "malloc", "label": '-it\'s $(x): "y" {z}', "allow_fill": True}
    explorer = gpumemlab.explore("allocation-sweep", "sim:gtx690-windows", tmp_path / "my out", static=False, **values)
    assert not printed(explorer.result.value)
    run(explorer)
    explorer.form.controls["sizes"].value = "1 MiB"
    command, sweep_file = printed(explorer.result.value)
    (shown,) = (result.record for result in explorer.runs.values())

    done = cli(*shlex.split(command)[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (pasted,) = (bundle.record for bundle in read_all([tmp_path / "my out"], damaged=[]))
    assert (pasted.parameters, pasted.findings) == (shown.parameters, shown.findings)
    assert shown.parameters["sizes"] == [128, 256]

    (tmp_path / "sweep.yml").write_text(sweep_file)
    (job,) = Grid(tmp_path / "sweep.yml").jobs()
    assert (job.device.spec, job.notebook.defaults | job.parameters) == ("sim:gtx690-windows", shown.parameters)


@given(sizes=st.lists(st.integers(1, 1 << 33), max_size=3), lengths=st.lists(st.integers(1, 10**7), max_size=3))
def test_a_printed_list_reads_back(sizes, lengths):
    for experiment, name, value in ("allocation-sweep", "sizes", sizes), ("launch-cost", "fft_lengths", lengths):
        parameters = find(experiment).parse({name: value})
        assert find(experiment).parse({name: typed(parameters)[name]}) == parameters


def test_an_emptied_list_stays_empty_in_a_sweep_file(tmp_path):
    parameters = find("launch-cost").parse({"fft_lengths": []})
    _, sweep_file = printed(how_to_repeat("launch-cost", "sim:h100", parameters, "results"))
    (tmp_path / "sweep.yml").write_text(sweep_file)
    assert Grid(tmp_path / "sweep.yml").jobs()[0].parameters["fft_lengths"] == []


def test_an_explorer_plays_a_pattern_of_your_own():
    def mine(gpu):
        gpu.free([gpu.allocate(MiB) for _ in range(4)][0])

    explorer = gpumemlab.explore("fragmentation", "sim:gtx690-windows", static=False, patterns=[mine])
    run(explorer)
    assert [run.findings["malloc"]["freed_bytes"] for run in explorer.runs.values()] == [
        MiB
    ] and "No command repeats" in text(explorer.result)


def test_a_request_has_exact_bytes_and_a_static_twin():
    view = gpumemlab.what_if_request("sim:h100", count=1, static=False)
    view.amounts[0].box.value = "2 MiB + 1 B"
    assert "malloc: 4 MiB (4,194,304 B)" in text(view.face) and "not fit" not in text(view.face)
    assert text(gpumemlab.what_if_request("sim:h100", 2 * MiB + 1, 1)) == text(view.face)


def test_a_box_reads_thousands_and_explains_what_it_refuses():
    count = gpumemlab.what_if_request("sim:h100", static=False).amounts[1]
    count.box.value = "1,200"
    assert count.value == 1200
    for wrong, reason in ("0", "at least 1"), ("1.5", "not a whole number"), ("2 KiB", "not a whole number"):
        count.box.value = wrong
        assert count.value == 1200 and reason in text(count.error)
    count.box.value = "3,000,000"  # past the slider's end
    assert count.value == 3_000_000 and not text(count.error)


@pytest.mark.parametrize(
    ("device", "size", "count", "reason"),
    [
        ("sim:gtx690-windows", "1.5 GB", 1, "no block can span, the largest of 1.25 GiB (1,341,915,136 B)"),
        ("sim:gtx690-windows", GiB, 2, "97,374,208 B more than the 1.91 GiB"),
        ("sim:rtx2070-windows", 400, 200_000, "6,037,333,607 B more than the 6.58 GiB"),
        ("sim:gtx690-windows", "1 PiB", 10**9, "more than the 1.91 GiB"),
    ],
)
def test_a_request_says_why_it_does_not_fit(device, size, count, reason):
    shown = text(gpumemlab.what_if_request(device, size, count))
    assert shown.count("does not fit") == 1 and reason in shown


def test_the_heap_view_gives_the_limit_or_why_there_is_none():
    heap = gpumemlab.what_if_heap("sim:h100", block_size=16, static=False)
    heap.amounts[0].box.value = "262,144"
    assert "171,474 would fail" in text(heap.face) and "HeapSize, 24313856" in text(heap.face)
    heap.amounts[1].box.value = "1 MiB"
    assert "does not fit" in text(heap.face) and "cudaDeviceSetLimit" not in text(heap.face)
    assert "no figures for the device heap" in text(gpumemlab.what_if_heap("sim:gtx690-windows", static=False))


def test_a_plan_fits_up_to_its_n():
    devices = "sim:h100, sim:gtx690-windows, SIM:H100"
    view = gpumemlab.what_if_plan(lambda n: [n * MiB], devices, static=False)
    assert "does not fit" not in text(view.face) and text(view.face).count("H100") == 1
    view.amounts[0].slider.value += 1
    assert text(view.face).count("does not fit") == 1


@pytest.mark.parametrize("device", SIMULATED)
def test_each_slider_goes_from_end_to_end(device):
    views = [gpumemlab.what_if_request(device, static=False)]
    views += [gpumemlab.what_if_plan({"buffers": [{"size_per_item": 100}]}, device, static=False)]
    if resolve(device).profile.heap:
        views += [gpumemlab.what_if_heap(device, static=False)]
    for view in views:
        for end, fits in ("min", True), ("max", False):
            for amount in view.amounts:
                amount.slider.value = getattr(amount.slider, end)
            assert "Nothing to show" not in text(view.face) and ("does not fit" not in text(view.face)) == fits
