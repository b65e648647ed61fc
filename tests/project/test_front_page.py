"""An error that is pasted into the site's front page leads to its cause, its fix and its lesson."""

import subprocess
import sys
import textwrap
from html import escape

import pytest

from tests.project.test_field_guide import CAUSES, OTHER_WORDINGS, PAIRS, SCRIPTS, error_of
from tools.lab import browser_page

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("site"),
    pytest.mark.filterwarnings("ignore"),
]
LOUD = [name for name in SCRIPTS if PAIRS[name].quotes and name != "non-leaf"]
SHAPES = "import torch; torch.ones(2, 3) @ torch.ones(2, 3)"


@pytest.fixture(scope="module")
def page(site):
    with browser_page() as page:
        page.context.set_offline(True)
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto((site / "index.html").as_uri())
        yield page


def paste(page, text):
    """For each part of the answer that shows, the causes of each of its messages."""
    page.get_by_label("Paste the message").fill(text)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    return page.evaluate(
        """() => Object.fromEntries([...answer.children].filter((part) => part.checkVisibility())
            .map((part) => [part.id, [...part.querySelectorAll(".entry")].map((entry) =>
                [...entry.querySelectorAll(".cause b a")].map((link) => link.textContent))]))"""
    )


def traceback_of(program, folder, *options):
    (folder / "train.py").write_text(program)
    command = [sys.executable, *options, folder / "train.py"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "name, edits",
    [(name, []) for name in LOUD] + [(name, edits) for name, *edits in OTHER_WORDINGS.values()],
)
def test_each_error_that_pytorch_raises_leads_to_its_cause(page, name, edits):
    error, cause = error_of(PAIRS[name].broken, *edits), PAIRS[name].cause
    # As it was raised, and as a narrow terminal breaks and colours it.
    lines = textwrap.wrap(error, 20, break_long_words=False)
    for text in error, "\r\n".join(f"\x1b[1;31m{line}\x1b[0m" for line in lines):
        found = paste(page, text)
        assert list(found) == ["known"], text
        (causes,) = found["known"]
        shown = page.locator("#answer").inner_text()
        assert cause in causes and CAUSES[cause][2].replace("`", "") in shown
        assert ("doesn't say which is yours" in shown) == (len(causes) > 1)


def test_ipythons_traceback_leads_to_the_programs_and_the_lesson(page, tmp_path):
    ipython = ["-m", "IPython", "--colors=linux", "--xmode=Context"]
    text = traceback_of(PAIRS["carried-state"].broken, tmp_path, *ipython)
    assert "\x1b[" in text
    assert paste(page, text) == paste(page, text.replace("\x1b", ""))
    assert "Take out any retain_graph=True" in page.locator("#answer").inner_text()
    card = page.locator("#known .cause", has_text="carried-state")
    card.get_by_role("link", name="carried-state").click()
    assert "Fixed" in page.locator("section:target").inner_text()
    page.go_back()
    card.get_by_role("link", name="hourglass").click()
    assert "hourglass" in page.locator("h1").inner_text()
    page.get_by_role("link", name="Autograd Clinic").first.click()
    page.wait_for_url("**/index.html")


def test_the_last_error_counts_and_the_rest_is_set_apart(page, tmp_path):
    # A warning that the guide knows, and then a TypeError.
    text = traceback_of(PAIRS["non-leaf"].broken, tmp_path)
    assert paste(page, text) == {"unknown": [], "elsewhere": [["non-leaf"]]}
    assert "TypeError: unsupported operand" in page.locator("#unknown").inner_text()
    warning = text.partition("Traceback")[0]
    assert paste(page, error_of(SHAPES) + warning) == {"unknown": [], "elsewhere": [["non-leaf"]]}
    comment = f"{SHAPES}  # was: Trying to backward through the graph a second time"
    assert list(paste(page, traceback_of(comment, tmp_path))) == ["unknown", "elsewhere"]
    two = error_of(PAIRS["cut-graph"].broken) + "\n" + error_of(PAIRS["wrong-tensor"].broken)
    assert paste(page, two) == {"known": [["wrong-tensor"]], "elsewhere": [["cut-graph"]]}


def test_an_unknown_message_gets_no_cause(page):
    for text in error_of(SHAPES), "gradient", "RuntimeError:", "ошибка":
        assert paste(page, text) == {"unknown": []}
        assert "doesn't know" in page.get_by_role("status").text_content()
    assert paste(page, " \n") == {}


def test_one_of_pytorchs_own_nodes_is_not_passed_off_as_a_custom_function(page):
    program = "import torch; w = torch.ones(3, requires_grad=True); y = w.sum()\n"
    error = error_of(program + "w.data = torch.ones(4); (w * 2).sum().backward()")
    assert "MulBackward0 returned an invalid gradient" in error
    paste(page, error)
    assert "this guide lacks your cause" in page.locator("#answer").inner_text()


def test_a_piece_of_a_message_lists_all_that_have_it(page):
    assert paste(page, "ValueError: can’t optimize a non") == {"partly": [["non-leaf"]]}
    assert paste(page, "does not require grad") == {"partly": [["cut-graph"], ["wrong-tensor"]]}


def test_html_in_the_paste_stays_text(page):
    text = 'KeyError: <img src=x onerror="window.ran = 1"><b>bold</b>'
    assert paste(page, text) == {"unknown": []}
    assert page.locator("#unknown code").inner_html() == escape(text, quote=False)
    assert page.evaluate("window.ran") is None


def test_without_javascript_the_messages_and_the_symptoms_can_be_opened(page, site):
    plain = page.context.browser.new_page(java_script_enabled=False)
    plain.goto((site / "index.html").as_uri())
    assert plain.locator("textarea").is_hidden()
    for words, cause in {
        "Memory grows": "accumulated-loss",
        "is NaN": "nan-in-backward",
        "weights never change": "not-optimized",
        "a second time": "computed-once",
    }.items():
        plain.locator("summary", has_text=words).click()
        assert cause in plain.locator("details[open]").all_inner_texts()[-1]
