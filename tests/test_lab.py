"""Real JupyterLab in headless Chromium."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import nbformat
import pytest
from support import CHROMIUM, MINE, all_gone, family, needs_browser, start, wait_for, write_notebook

import gpumemlab


@pytest.fixture
def lab(tmp_path):
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    offline = (
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    )
    words = (
        "lab",
        tmp_path / "my lab é",
        "--no-browser",
        "--LabApp.expose_app_in_browser=True",
        *offline,
    )
    process = start(*words, env=os.environ | folders | {"CUDA_VISIBLE_DEVICES": ""}, stderr=subprocess.DEVNULL)
    info = wait_for(lambda: "".join(path.read_text() for path in tmp_path.glob("RUNTIME/jpserver-*.json")))
    process.info = json.loads(info)
    yield process
    process.terminate()
    process.communicate(timeout=30)


@needs_browser
def test_open_slide_run_and_cancel(lab):
    from playwright.sync_api import expect, sync_playwright

    assert lab.info["hostname"] == "localhost" and lab.info["token"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(lab.info["url"] + "api/contents")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 960, "height": 4400})
        page.goto(f"{lab.info['url']}?token={lab.info['token']}")
        expect(page.get_by_role("heading", name="Out of memory, with memory free?")).to_be_in_viewport()
        page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'", timeout=90_000
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => 0)")

        expect(page.get_by_text("malloc: 1.95 GiB")).to_be_visible()
        page.locator(".noUi-handle").first.press("ArrowLeft")
        expect(page.get_by_text("1,000 blocks of 881,744 B is")).to_be_visible()

        def button(name):
            return page.locator("button.jupyter-button:visible", has_text=name)

        button("Run").click()
        plot = page.get_by_alt_text("A request of 2 MiB + 1 B costs 4 MiB with malloc")
        expect(plot).to_be_visible()
        assert plot.evaluate("image => image.naturalWidth") > 500
        expect(page.get_by_text("gpumemlab run allocation-sweep --device sim:h100")).to_be_visible()

        count = page.get_by_label("small count")
        count.fill("many")
        error = page.get_by_text("'many' is not a whole number")
        expect(error).to_be_visible()
        assert error.bounding_box()["height"] < 40  # two lines at most
        expect(button("Run")).to_be_disabled()
        count.fill("1000000")
        button("Run").click()
        expect(page.get_by_text("sweeping")).to_be_visible()
        workers = family(lab.pid, "device.worker")
        page.locator(".noUi-handle").first.press("ArrowRight")  # the kernel still answers while it measures
        expect(page.get_by_text("1,000 blocks of 1 MiB is")).to_be_visible()
        button("Cancel").click()
        expect(page.get_by_text("cancelled")).to_be_visible()
        assert workers and all_gone(workers)


@needs_browser
def test_the_terminal_a_reports_links_and_a_renamed_notebook(lab, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    home = tmp_path / "my lab é"
    notebook = nbformat.read(write_notebook(home / "copy.ipynb", *MINE), 4)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, home / "copy.ipynb")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page()
        page.goto(f"{lab.info['url']}lab/tree/copy.ipynb?token={lab.info['token']}")
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        page.wait_for_function(idle, timeout=90_000)
        page.evaluate("jupyterapp.shell.currentWidget.context.rename('renamed.ipynb')")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => 0)")
        assert list(gpumemlab.load_results(home / "results")["runs"].experiment) == ["renamed"]

        page.evaluate("jupyterapp.commands.execute('terminal:create-new').then(() => 0)")
        page.wait_for_function("jupyterapp.shell.currentWidget.content.session?.connectionStatus == 'connected'")
        page.locator(".jp-Terminal").click()
        page.keyboard.type("gpumemlab report results; echo $? > status\n")
        assert wait_for(lambda: "".join(path.read_text() for path in home.glob("status"))) == "0\n"

        page.evaluate(
            "jupyterapp.commands.execute('docmanager:open', {path: 'results/report/index.html'}).then(() => 0)"
        )
        viewer = page.frame_locator(".jp-HTMLViewer iframe")
        # The second link is on a page that Jupyter served, rather than the viewer.
        for link, url in (
            ('a[href^="runs/"]', "**/runs/*/index.html"),
            ('a[href="../../index.html"]', "**/report/index.html"),
        ):
            with page.expect_response(url) as followed:
                viewer.locator(link).first.click()
            assert followed.value.status == 200

        stranger = browser.new_page()
        stranger.goto(f"{lab.info['url']}files/results/report/index.html")
        assert "/login" in stranger.url
