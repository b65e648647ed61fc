"""A real JupyterLab in a real browser, for screenshots and for the browser test."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from autograd_clinic.resources import FIRST_LESSON

LAPTOP = {"width": 1366, "height": 768}
_SERVE = (
    "import pathlib, sys; from autograd_clinic.classroom.lab import serve;"
    "serve(pathlib.Path(sys.argv[1]), port=0, open_browser=False)"
)


def find_browser() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def browser_page() -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser())
        yield browser.new_page(viewport=LAPTOP)


@contextlib.contextmanager
def open_lab(
    folder: Path, notebook: str, dark: bool = False, home: Path | None = None
) -> Iterator[Page]:
    """Opens `folder/notebook` on the server that `start` runs, as a new user would see it.

    Jupyter keeps its settings and its trusted notebooks in `home`. Pass the same one again to come
    back as the same user. The server's terminal goes to `home/server.log`.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as new_home:
        home = home or Path(new_home)
        settings = {
            "apputils-extension/themes": {"theme": f"JupyterLab {'Dark' if dark else 'Light'}"},
            # Draws every cell, on screen or not, so that each can be found.
            "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
        }
        for name, values in settings.items():
            path = home / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        (home / "jupyter_server_config.py").write_text("c.LabApp.expose_app_in_browser = True")
        places = dict.fromkeys(["JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"], str(home))
        log = home / "server.log"
        with log.open("wb") as terminal:
            server = subprocess.Popen(
                [sys.executable, "-c", _SERVE, folder.absolute()],
                env={**os.environ, **places, "OMP_NUM_THREADS": "1"},
                stdout=terminal,
                stderr=terminal,
            )
        try:
            address = _wait_for_address(server, log).replace(FIRST_LESSON, notebook)
            with browser_page() as page:
                page.set_default_timeout(120_000)
                page.goto(f"{address}&reset")
                page.wait_for_selector(".jp-Notebook .jp-RenderedMarkdown h1")
                yield page
        finally:
            server.terminate()
            server.wait(60)


def _wait_for_address(server: subprocess.Popen, log: Path) -> str:
    for _ in range(1500):
        if found := re.search(r"(http://\S+token=\w+)\s", log.read_text(errors="replace")):
            return found[1]
        if server.poll() is not None:
            break
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(errors='replace')}")


def command(page: Page, name: str) -> None:
    """Runs one of JupyterLab's commands, as its menu does, once the kernel is there."""
    page.evaluate(
        """async (name) => {
            await jupyterapp.shell.currentWidget.sessionContext.ready;
            await jupyterapp.commands.execute(name);
        }""",
        name,
    )


def run_all(page: Page) -> None:
    """Run > Run All Cells, to the last cell's end."""
    page.evaluate(
        """async () => {
            await jupyterapp.shell.currentWidget.sessionContext.ready;
            await jupyterapp.commands.execute("notebook:clear-all-cell-outputs");
            jupyterapp.commands.execute("notebook:run-all-cells");
        }"""
    )
    # A folded cell shows no number.
    prompts = ".jp-NotebookPanel:visible .jp-CodeCell .jp-InputArea-prompt"
    last_prompt = page.locator(prompts).last
    expect(last_prompt).to_have_text(re.compile(r"\d"), timeout=900_000)
