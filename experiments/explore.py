"""Use `plot.explore` in a real JupyterLab, or time its moves.

    python experiments/explore.py [FOLDER]
    python experiments/explore.py --time

The first starts a lab on localhost, works the widget in headless Chromium, checks what it shows,
and saves screenshots. It needs the `notebooks` extra, `pip install playwright`, and `chromium` on
the PATH. The second needs no browser. It times the fits and the picture of each move on 300 points.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
from sklearn.datasets import make_moons

from jaxsvm import plot

CELLS = (
    "from jaxsvm import plot\nexplorer = plot.explore()\nexplorer",
    "import json\nX, y = explorer.data\nmodel = explorer.model\n"
    "print(json.dumps([model.kernel, model.C, len(X), X[-1].tolist(), int(y[-1])]))",
)
LAB_SETTINGS = {
    "ServerApp.ip": "127.0.0.1",
    "ServerApp.port_retries": 0,
    "ServerApp.allow_root": True,
    "LabApp.news_url": "",
    "LabApp.extension_manager": "readonly",
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
}
POINT = 1.5, 1.0


def print_times() -> None:
    """Go through the moves twice, and time the second round."""
    explorer, random = (
        plot.explore(*make_moons(300, noise=0.25, random_state=0)),
        np.random.default_rng(0),
    )

    def slide(slider: Any) -> list[Callable[[], object]]:
        """Go over the slider's whole range, and back to where it was."""
        values = *np.logspace(slider.min, slider.max, 10), slider.value
        return [partial(setattr, slider, "value", value) for value in values]

    def click() -> None:
        explorer._on_click(explorer.screen, {"at": random.uniform(0.3, 0.55, 2)}, [])

    kernels = ["poly", "linear", "rbf"] * 3
    moves = {
        "C": slide(explorer.C),
        "gamma": slide(explorer.gamma),
        "kernel": [partial(setattr, explorer.kernel, "value", name) for name in kernels],
        "new point": [click] * 10,
    }

    def milliseconds(move: Callable[[], object]) -> float:
        before, began = explorer.model, time.perf_counter()
        move()
        assert explorer.model is not before, explorer.error.value
        return 1000 * (time.perf_counter() - began)

    for _ in range(2):
        explorer.reset.click()
        times = {name: list(map(milliseconds, some)) for name, some in moves.items()}
    for name, some in (times | {"all": np.concatenate([*times.values()])}).items():
        print(f"{name:>9}: median {np.median(some):.0f} ms, worst {max(some):.0f} ms")


@contextmanager
def lab() -> Iterator[str]:
    """Serve a notebook from a temporary folder, with default settings, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
        notebook.metadata.kernelspec = dict(name="python3", display_name="Python 3")
        nbformat.write(notebook, Path(folder, "explore.ipynb"))
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", f"--port={port}"]
        command += [f"--{name}={value}" for name, value in LAB_SETTINGS.items()]
        own = {f"JUPYTER_{kind}_DIR": f"{folder}/.{kind}" for kind in ("CONFIG", "DATA", "RUNTIME")}
        environment = os.environ | own | {"JUPYTER_TOKEN": token}
        pipe: dict[str, Any] = dict(stderr=subprocess.PIPE, text=True)
        with subprocess.Popen(command, cwd=folder, env=environment, **pipe) as server:
            try:
                if not any("is running at" in line for line in server.stderr):
                    raise RuntimeError("JupyterLab did not start.")
                yield f"http://127.0.0.1:{port}/doc/tree/explore.ipynb?token={token}"
            finally:
                server.terminate()
                server.communicate()


def check(page: Any, folder: Path) -> None:
    """Make each kind of move with the mouse, and compare the page with the notebook's state."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    cells, widget = page.locator(".jp-CodeCell"), page.locator(".widget-vbox")
    image, sliders = widget.locator("img"), widget.locator(".noUi-target")
    status, choices = widget.locator(".widget-html-content").first, widget.locator("select")

    def run(k: int) -> None:
        cells.nth(k).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")

    @contextmanager
    def move(name: str) -> Iterator[None]:
        picture, text = image.get_attribute("src"), status.inner_text()
        yield
        expect(image).not_to_have_attribute("src", picture)
        expect(status).not_to_have_text(text)
        page.wait_for_timeout(1000)  # A drag is several moves.
        widget.screenshot(path=folder / f"{name}.png")
        print(f"{name}: {status.inner_text()}")

    def click(target: Any, across: float, up: float) -> None:
        box = target.bounding_box()
        page.mouse.click(box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])

    expect(page.get_by_text("| Idle")).to_be_attached()
    run(0)
    expect(status).to_contain_text("among 60 points")
    expect(image).to_be_visible()
    page.screenshot(path=folder / "lab.png")
    for name, slider, share in ("gamma", 1, 0.3), ("C", 0, 0.8), ("gamma_again", 1, 0.5):
        with move(name):
            click(sliders.nth(slider), share, 0.5)
    with move("drag"):
        sliders.last.locator(".noUi-handle").hover()
        page.mouse.down()
        box = sliders.last.bounding_box()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"], steps=10)
        page.mouse.up()
    with move("linear"):
        choices.first.select_option(label="linear")
    expect(sliders.last).to_have_attribute("disabled", "true")

    # A second widget on the same points tells where the point lies in the picture.
    ax = plot.explore().picture.ax
    shares = (ax.transData - ax.figure.transFigure).transform(POINT)
    choices.last.select_option(label="1")
    with move("point"):
        click(image, *shares)
    run(1)
    kernel, C, n, point, label = json.loads(cells.nth(1).locator(".jp-OutputArea pre").inner_text())
    assert (kernel, n, label) == ("linear", 61, 1), (kernel, n, label)
    np.testing.assert_allclose(C, 100)
    np.testing.assert_allclose(point, POINT, atol=0.02)
    with move("undo"):
        widget.get_by_role("button", name="Undo").click()
    expect(status).to_contain_text("among 60 points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="explore_screenshots")
    parser.add_argument("--time", action="store_true", help="only time the moves")
    arguments = parser.parse_args()
    if arguments.time:
        return print_times()
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or parser.error("chromium is not on the PATH.")
    with lab() as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport=dict(width=1150, height=1050))
        page.goto(address)
        check(page, arguments.folder)
    print(f"All checks passed. The screenshots are in {arguments.folder}.")


if __name__ == "__main__":
    main()
