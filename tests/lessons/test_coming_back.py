"""A learner restarts the kernel, stops the course and comes back, in a real JupyterLab."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from autograd_clinic.classroom.copying import copy_course
from autograd_clinic.jupyter import WIDGET_VIEW
from autograd_clinic.resources import FIRST_LESSON
from autograd_clinic.teaching.exercises import load
from tools.lab import command, open_lab, run_all

LESSON = "01_what_backward_needs.ipynb"

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_browser")]


def shown(page):
    return page.locator(".jp-NotebookPanel:visible")


def move_slider(widget, key):
    # The slider is hidden while the kernel connects, and `press` doesn't wait for it.
    expect(widget.get_by_role("slider")).to_be_visible()
    widget.get_by_role("slider").press(key)


def assert_the_slider_works(widget):
    first = widget.locator("img").first.get_attribute("src")
    move_slider(widget, "End")
    expect(widget.locator("img").first).not_to_have_attribute("src", first)
    expect(widget.locator(".gone, .waiting").locator("visible=true")).to_have_count(0)


def assert_it_is_a_still(widget):
    expect(widget.get_by_text("Run the cell to get its slider")).to_be_visible()
    expect(widget.locator("img").first).to_be_visible()
    expect(widget.get_by_role("slider")).to_be_hidden()


def kernel(page, call):
    page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{call} }}")


def test_a_restart_and_a_new_day(tmp_path):
    expect.set_options(timeout=120_000)
    folder, home = tmp_path / "mes leçons", tmp_path / "home"
    copy_course(folder)
    exercise = load("01.2")

    with open_lab(folder, LESSON, home=home) as page:
        answer = shown(page).locator(".jp-CodeCell", has_text=f"def {exercise.function}(")
        answer.locator(".cm-content").click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(exercise.solutions[0])
        run_all(page)
        check = shown(page).locator(".jp-CodeCell", has_text='check("01.2")')
        expect(check).to_contain_text("Right.")
        widget = shown(page).locator(".clinic-slider").first
        assert_the_slider_works(widget)

        kernel(page, "restartKernel()")
        assert_it_is_a_still(widget)
        check.locator(".cm-content").press("Shift+Enter")
        expect(check).to_contain_text(re.compile("NameError.*Run All Above Selected Cell", re.S))
        check.locator(".cm-content").click()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_role("menuitem", name="Run All Above Selected Cell").click()
        check.locator(".cm-content").press("Shift+Enter")
        expect(check).to_contain_text("Right.")
        expect(check).not_to_contain_text("Run All Above")
        assert_the_slider_works(widget)

        kernel(page, "shutdown()")
        assert_it_is_a_still(widget)
        kernel(page, "changeKernel({name: 'python3'})")
        indicator = shown(page).locator(".jp-Notebook-ExecutionIndicator")
        expect(indicator).to_have_attribute("data-status", "idle")
        move_slider(widget, "Home")
        expect(widget.get_by_text("The kernel doesn't answer")).to_be_visible()
        command(page, "docmanager:save")
    assert WIDGET_VIEW not in (folder / LESSON).read_text(encoding="utf-8")
    assert "encryption" not in (home / "server.log").read_text()

    with open_lab(folder, FIRST_LESSON, home=home) as page:
        expect(shown(page).get_by_title("01.2 solved")).to_be_visible()
        run_all(page)
        expect(shown(page).get_by_title("01.2 solved")).to_be_visible()
        expect(shown(page).get_by_title("01.1 not tried")).to_be_visible()
        expect(shown(page)).not_to_contain_text("newer version")
        shown(page).locator("b", has_text="Go on in").get_by_role("link").click()
        lesson = page.locator(".jp-NotebookPanel", has_text='check("01.2")')
        assert_it_is_a_still(lesson.locator(".jp-OutputArea", has_text="still picture").first)
        expect(lesson).not_to_contain_text("model not found")


def test_an_unfinished_exercise_does_not_stop_the_run_and_another_cell_is_named(tmp_path):
    expect.set_options(timeout=120_000)
    copy_course(tmp_path / "lessons")
    path = tmp_path / "lessons" / LESSON
    notebook = nbformat.read(path, 4)

    def place_of(text):
        return next(i for i, cell in enumerate(notebook.cells) if text in cell.source)

    notebook.cells[place_of("def add_and_backward_twice(")].source += "\n)"
    notebook.cells.insert(place_of('check("01.2")'), nbformat.v4.new_code_cell("train_shares()"))
    notebook.cells.insert(place_of('check("01.2")'), nbformat.v4.new_code_cell("pass\npritn(1)"))
    nbformat.write(notebook, path)

    with open_lab(path.parent, LESSON) as page:
        last = shown(page).locator(".jp-CodeCell", has_text='check("01.3")')

        def run_above_and_then(code, until):
            last.locator(".cm-content").click()
            command(page, "notebook:run-all-above")
            expect(shown(page).locator(".jp-OutputArea", has_text=until)).to_be_visible()
            indicator = shown(page).locator(".jp-Notebook-ExecutionIndicator")
            expect(indicator).to_have_attribute("data-status", "idle")
            last.locator(".cm-content").click()
            page.keyboard.press("ControlOrMeta+a")
            page.keyboard.insert_text(f'{code}  # check("01.3")')
            page.keyboard.press("Control+Enter")

        command(page, "notebook:clear-all-cell-outputs")
        run_above_and_then("fit_line", until="name 'pritn' is not defined")
        expect(last).to_contain_text(re.compile(r"Exercise 2: repair.*line 2 .*pritn\(1\)"))
        last.get_by_role("link").click()
        typo = shown(page).locator(".jp-CodeCell", has_text="pritn").first
        expect(shown(page).locator("h3", has_text="Exercise 2: repair")).to_be_in_viewport()
        typo.locator(".cm-content").click()
        command(page, "notebook:delete-cell")
        run_above_and_then("fit_line", until="call train_shares()")
        expect(last).to_contain_text("__main__.fit_line")
