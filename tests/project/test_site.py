import json
import re
import subprocess
import sys

import nbformat
import pytest

from tools.lesson_source import ROOT, lesson_names

build_site = pytest.importorskip("tools.build_site", reason="needs the docs extra")


def test_a_missing_page_anchor_or_picture_is_reported(tmp_path):
    (tmp_path / "b c.html").write_text('<h1 id="top">')
    (tmp_path / "a.html").write_text(
        '<a href="b%20c.html#top"><a href="#"><a href="https://example.org/x">'
        '<a href="b%20c.html#end"><a href="d.html"><img src="e.png">'
    )
    expected = ["a.html: b%20c.html#end", "a.html: d.html", "a.html: e.png"]
    assert list(build_site.broken_links(tmp_path)) == expected


@pytest.mark.parametrize(
    "address, labels",
    [
        ("../a/local/clone", []),
        ("git@example.org:owner/course.git", ["Run on Binder"]),
        ("git@github.com:owner/course.git", ["Open in Colab", "Run on Binder"]),
    ],
)
def test_a_lesson_gets_the_launch_links_that_its_address_allows(monkeypatch, address, labels):
    from docs import conf

    monkeypatch.setenv("AUTOGRAD_CLINIC_REPOSITORY", address)
    source = [(ROOT / "notebooks" / "02_hourglass.ipynb").read_text(encoding="utf-8")]
    conf._adapt(None, "notebooks/02_hourglass", source)
    top = json.loads(source[0])["cells"][0]["source"]
    assert re.findall(r'02_hourglass.ipynb">(.*?)</a>', top) == labels
    assert top.count("https://") == len(labels)


@pytest.mark.slow
@pytest.mark.xdist_group("site")
def test_a_published_site_launches_each_lesson_and_keeps_its_own_links(site):
    for name in lesson_names():
        html = (site / "notebooks" / f"{name}.html").read_text(encoding="utf-8")
        under_the_title = html.partition("</h1>")[2].partition("</p>")[0]
        assert f'OWNER/NAME/blob/colab/{name}.ipynb">Open in Colab' in under_the_title
        assert f'{name}.ipynb">Run on Binder' in under_the_title
    readme = (site / "README.html").read_text(encoding="utf-8")
    article = readme.partition("<article")[2].partition("</article>")[0]
    assert 'href="notebooks/02_hourglass.html"' in article and "mybinder.org/v2/gh/" in article
    assert "owner.github.io" not in readme and 'src="http' not in readme


@pytest.mark.slow
def test_a_built_lesson_has_cell_numbers_and_formulas_that_need_no_script(tmp_path):
    cell = nbformat.v4.new_code_cell("1 + 1", execution_count=7)
    text = nbformat.v4.new_markdown_cell("# A lesson\n\nThe slope of $x^3$ is\n\n$$3x^2$$")
    nbformat.write(nbformat.v4.new_notebook(cells=[text, cell]), tmp_path / "lesson.ipynb")
    options = ["-q", "-c", str(ROOT / "docs"), "-Droot_doc=lesson", "-Dinclude_patterns=*.ipynb"]
    command = [sys.executable, "-m", "sphinx", *options, tmp_path, tmp_path / "site"]
    subprocess.run(command, cwd=ROOT, check=True)
    html = (tmp_path / "site" / "lesson.html").read_text(encoding="utf-8")
    assert "In[7]" in html and html.count("<msup>") == 2 and "mathjax@" not in html.lower()


def test_a_page_that_is_too_wide_or_needs_the_network_is_reported(tmp_path, needs_browser):
    (tmp_path / "fine.html").write_text("<p>Text")
    (tmp_path / "wide.html").write_text('<p style="margin: 0; width: 492px">Text')
    (tmp_path / "online.html").write_text('<script src="http://127.0.0.1/a.js"></script>')
    assert list(build_site.phone_faults(tmp_path)) == [
        "online.html fetches http://127.0.0.1/a.js",
        "wide.html is 500 pixels wide",
    ]
