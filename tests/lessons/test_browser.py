"""A learner's first minutes, in a real JupyterLab and a real browser."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from autograd_clinic.teaching.exercises import load
from tools.lab import open_lab, run_all

WAIT = 120_000


@pytest.mark.slow
@pytest.mark.usefixtures("needs_browser")
def test_a_fresh_copy_from_the_start_page_to_a_solved_exercise(tmp_path):
    expect.set_options(timeout=WAIT)
    subprocess.run([sys.executable, "-m", "autograd_clinic", "copy", tmp_path], check=True)
    with open_lab(tmp_path, "00_start_here.ipynb") as page:
        page.get_by_role("link", name="2. The hourglass").click()
        lesson = page.locator(".jp-NotebookPanel:visible", has_text="The case")
        expect(lesson.locator("h1")).to_contain_text("The hourglass")
        expect(lesson.locator(".jp-OutputArea-output")).to_have_count(0)

        run_all(page)
        error = lesson.locator('[data-mime-type="application/vnd.jupyter.stderr"]').first
        expect(error).to_contain_text("Trying to backward through the graph a second time")
        graph = lesson.get_by_alt_text("One chain of shared nodes")
        assert 200 < graph.evaluate("image => image.naturalHeight") < 650

        widget = lesson.locator(".widget-vbox").first
        first_picture = widget.locator("img").get_attribute("src")
        widget.locator(".noUi-handle").press("End")
        expect(widget).to_contain_text("Forward 2")
        assert widget.locator("img").get_attribute("src") != first_picture

        hint = lesson.locator("details p", has_text="Which tensor is computed at step 1")
        expect(hint).to_be_hidden()
        lesson.locator("details", has_text="Which tensor is computed").locator("summary").click()
        expect(hint).to_be_visible()

        check = lesson.locator(".jp-CodeCell", has_text='check("02.2")')
        expect(check).to_contain_text("Not done yet.")
        lesson.locator(".jp-CodeCell .cm-content", has_text="class TinyUNet").click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(load("02.2").solutions[0])
        page.keyboard.press("Shift+Enter")
        check.locator(".cm-content").press("Shift+Enter")
        expect(check).to_contain_text("Right.")
