"""The site's sliders: recorded in a real run, and moved in a browser with no kernel or network."""

import json

import nbformat
import pytest

from autograd_clinic.jupyter import STILL_REMARK
from autograd_clinic.teaching.widgets import RECORD_FRAMES
from tools import build_notebooks, sliders
from tools.lab import browser_page
from tools.lesson_source import ROOT, lesson_names

SHOWN = """(slider) => [...slider.querySelectorAll("img")]
    .filter((image) => image.checkVisibility({visibilityProperty: true}))
    .map((image) => ({
        src: image.src, alt: image.alt, width: image.naturalWidth,
        layout: [
            slider.offsetHeight,
            Math.round(image.getBoundingClientRect().top - slider.getBoundingClientRect().top),
            slider.querySelector("input").offsetWidth,
        ],
    }))"""
LESSON = [
    """
from matplotlib.figure import Figure
from autograd_clinic.teaching import browse, flip_through
word = "first"
def plot(index):
    return Figure(figsize=(1, 1)).subplots().set_title(f"{word} {index}").figure
""",
    "browse(6, plot, alt='a')",
    "word = 'later'; browse(6, plot, alt='b', label='<i>pixels')",
    "flip_through({'one': plot(0), 'two': plot(1)})",
    "browse(6, plot, alt='photographs')",
]


def stored(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


@pytest.mark.parametrize("name", lesson_names())
def test_every_still_has_its_frames_and_the_notebook_carries_none(name):
    notebook = stored(name)
    assert '"frames"' not in json.dumps(notebook)
    sliders.put_sliders_in(name, notebook)
    assert STILL_REMARK not in json.dumps(notebook)


def test_frames_that_are_missing_or_from_another_run_are_refused():
    notebook = stored("01_what_backward_needs")
    for other in "02_hourglass", "09_your_own_code":
        with pytest.raises(ValueError, match=f"tools.build_notebooks {other}"):
            sliders.put_sliders_in(other, notebook)


@pytest.mark.slow
def test_a_build_records_each_slider_as_its_cell_drew_it(tmp_path, monkeypatch):
    cells = list(map(nbformat.v4.new_code_cell, LESSON))
    cells[-1].metadata.tags = ["photographs"]
    (tmp_path / "notebooks").mkdir()
    monkeypatch.setattr(build_notebooks, "ROOT", tmp_path)
    monkeypatch.setattr(build_notebooks, "read_source", lambda _: cells)
    monkeypatch.setattr(sliders, "FRAMES", tmp_path / "frames")
    monkeypatch.setenv(RECORD_FRAMES, "1")
    build_notebooks.build("lesson", text_only=False)

    recorded = json.loads((tmp_path / "frames" / "lesson.json").read_text())
    assert [len(slider["frames"]) for slider in recorded] == [4, 6, 2]
    notebook = nbformat.read(tmp_path / "notebooks" / "lesson.ipynb", 4)
    assert "base64" not in json.dumps(notebook.cells[-1])
    sliders.put_sliders_in("lesson", notebook)
    examples, pixels = (cell.outputs[0].data["text/html"] for cell in notebook.cells[1:3])
    assert 'alt="a (first 3)"' in examples and "keeps 4 of the 6 examples" in examples
    assert "&lt;i&gt;pixels" in pixels and "keeps" not in pixels


@pytest.mark.slow
@pytest.mark.xdist_group("site")
@pytest.mark.parametrize("width, scheme", [(1366, "light"), (360, "dark")])
def test_every_slider_shows_every_frame_and_nothing_moves(site, width, scheme):
    files = sorted(sliders.FRAMES.glob("*.json"))
    assert files
    with browser_page() as page:
        page.context.set_offline(True)
        page.set_viewport_size({"width": width, "height": 740})
        page.emulate_media(color_scheme=scheme)
        for path in files:
            page.goto((site / "notebooks" / f"{path.stem}.html").as_uri())
            page.add_style_tag(content="html { scroll-behavior: auto !important }")
            assert "still picture" not in page.content()
            on_page = page.locator(".slider").all()
            for slider, recorded in zip(on_page, json.loads(path.read_bytes()), strict=True):
                control = slider.get_by_role("slider", name=recorded["label"])
                (first,) = slider.evaluate(SHOWN)
                for number, frame in enumerate(recorded["frames"], 1):
                    (image,) = slider.evaluate(SHOWN)
                    assert image["src"] in frame and image["width"] and image["alt"]
                    assert image["layout"] == first["layout"]
                    said = f"{number} of {len(recorded['frames'])}: {image['alt']}"
                    assert control.get_attribute("aria-valuetext") == said
                    control.press("ArrowRight")
                control.click(position={"x": 2, "y": 20})
                assert slider.evaluate(SHOWN) == [first]


@pytest.mark.slow
@pytest.mark.xdist_group("site")
def test_without_javascript_the_still_shows_and_no_dead_control(site):
    with browser_page() as page:
        plain = page.context.browser.new_page(java_script_enabled=False)
        plain.goto((site / "notebooks" / "11_nan_gradients.html").as_uri())
        slider = plain.locator(".slider").first
        (image,) = slider.evaluate(SHOWN)
        assert image["src"] in json.dumps(stored("11_nan_gradients"))
        assert slider.locator("input").is_hidden()
