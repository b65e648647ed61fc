"""The instructor's guide, the slides and the handout."""

import re

import pytest

from tools import build_workshop
from tools.build_workshop import DOCS, read_table
from tools.lab import browser_page
from tools.workshop import from_lessons

# The numbers of the slides on which something passes the edge, or a picture is squeezed.
OVERFLOWING = """() => [...document.querySelectorAll("section")].filter((slide) => {
    const frame = slide.getBoundingClientRect();
    const floor = slide.querySelector("footer").getBoundingClientRect().top;
    return [...slide.querySelectorAll(":not(footer)")].some((part) => {
        const box = part.getBoundingClientRect();
        return box.top < frame.top || box.bottom > floor
            || box.left < frame.left || box.right > frame.right
            || part.scrollWidth > part.clientWidth + 1
            || (part.tagName === "IMG" && (!part.naturalWidth || box.height < frame.height / 2));
    });
}).map((slide) => slide.id)"""


def stable(html):
    """Without what a run of the lessons made."""
    html = re.sub(r"<(\w+) data-output.*?</\1>", r"<\1>", html, flags=re.DOTALL)
    return re.sub(r'src="data:[^"]*"', "src", html).splitlines()


@pytest.mark.parametrize("name", ["slides", "handout"])
def test_the_committed_file_is_what_its_sources_give(name):
    committed = (DOCS / f"{name}.html").read_text(encoding="utf-8")
    built = getattr(build_workshop, name)()
    assert stable(committed) == stable(built), "Run: python -m tools.build_workshop"


def test_the_handouts_messages_are_those_of_the_field_guide():
    guide = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.glob("field-guide*.md"))
    handout = build_workshop.handout()
    messages = re.findall("<td[^>]*>&quot;(.*?)&quot;", handout)
    assert messages
    assert [text for text in messages if text not in guide] == []


def test_the_key_to_the_clinic_agrees_with_the_lesson():
    lesson = (from_lessons.NOTEBOOKS / "sources/09_your_own_code.py").read_text(encoding="utf-8")
    causes = re.findall(r"### Case (\w) .*?The cause is \*\*([\w-]+)", lesson, re.DOTALL)
    key = read_table("workshop.md", "9. Your own code")
    assert [(row["case"], row["cause"]) for row in key] == causes


@pytest.mark.parametrize(
    "take, complaint",
    [
        (lambda: from_lessons.picture("02", "Unicorns"), "02 has no code under.*'Unicorns'"),
        (lambda: from_lessons.picture("02", "Break"), "0 cells with a picture under 'Break'"),
        (lambda: from_lessons.picture("02", "Fix", captions=["A", "B"]), "has 1 pictures"),
        (lambda: from_lessons.message("02", "Break", "a unicorn"), "no 'a unicorn' to mark"),
        (lambda: from_lessons.definition("02", "Hour"), "defines no Hour"),
        (lambda: from_lessons.definition("99", "Hourglass"), "number 99"),
        (lambda: read_table("field-guide.md", "Unicorns"), "no table under.*Unicorns"),
    ],
)
def test_what_is_gone_or_unclear_is_named(take, complaint):
    with pytest.raises(from_lessons.Missing, match=complaint):
        take()


@pytest.fixture(scope="module")
def page(needs_browser):
    with browser_page() as page:
        page.context.set_offline(True)
        yield page


def visit(page, name, media="screen"):
    """Opens a page of docs/ from its file, and checks that it asks for nothing else."""
    address, asked = (DOCS / name).as_uri(), []
    page.goto("about:blank")
    page.emulate_media(media=media)
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address)
    assert [url for url in asked if not url.startswith("data:")] == [address]


def pages_in(pdf):
    return len(re.findall(rb"/Type\s*/Page\b", pdf))


def test_no_slide_overflows_and_each_prints_on_a_page(page):
    visit(page, "slides.html", media="print")
    assert page.evaluate(OVERFLOWING) == []
    assert page.locator("img:not([alt]), img[alt='']").count() == 0
    assert pages_in(page.pdf(prefer_css_page_size=True)) == page.locator("section").count()

    page.evaluate("document.querySelector('section p').textContent = 'word '.repeat(300)")
    assert page.evaluate(OVERFLOWING) == ["1"]


def test_keys_and_clicks_turn_the_slides_which_fit_the_window(page):
    visit(page, "slides.html")
    shown = page.locator("section:visible")
    last = page.locator("section").count()
    keys = ["ArrowLeft", "ArrowRight", "Space", "Shift+Space", "End", "ArrowRight", "ArrowLeft"]
    for key, number in zip(keys, [1, 2, 3, 2, last, last, last - 1], strict=True):
        page.keyboard.press(key)
        assert shown.get_attribute("id") == str(number)
    for x, number in [(20, last - 2), (1340, last - 1)]:
        page.mouse.click(x, 10)
        assert shown.get_attribute("id") == str(number)
    for width, height in [(800, 600), (1600, 450)]:
        page.set_viewport_size({"width": width, "height": height})
        box = shown.bounding_box()
        assert (box["width"], box["height"]) == pytest.approx((800, 450), abs=1)


@pytest.mark.parametrize("paper", ["A4", "Letter"])
# Every machine has a monospace font, and it is wider than the usual fonts for text.
@pytest.mark.parametrize("style", ["", "* { font-family: monospace, monospace !important }"])
def test_the_handout_prints_on_two_sides_in_any_usual_font(page, paper, style):
    visit(page, "handout.html", media="print")
    page.add_style_tag(content=f"{style} body {{}}")
    assert pages_in(page.pdf(format=paper)) == 2
    assert page.evaluate("document.querySelector('img').naturalWidth") > 0
    assert page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)") > 14  # 11 pt
