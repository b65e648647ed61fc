"""Sphinx settings. The sources are read in place, from the repository's root."""

import json
import re

from docutils import nodes
from latex2mathml.converter import convert

from tools.addresses import FIRST_LESSON, public_repository
from tools.binder_badge import with_local_lessons
from tools.sliders import put_sliders_in

project = "Autograd Clinic"
extensions = ["myst_nb", "tools.front_page"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "data/README.md", "data/cases/README.md"]
include_patterns += ["CHANGELOG.md", "notebooks/*.ipynb"]

nb_execution_mode = "off"
nb_merge_streams = True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# A backtick in one of PyTorch's messages stops the strict highlighter. A lenient one takes over.
suppress_warnings = ["misc.highlighting_failure"]

html_theme = "furo"
# Browsers typeset it themselves, so the site needs no network.
html_math_renderer = "mathml"
html_title = project
html_show_copyright = False
html_copy_source = False
templates_path = ["templates"]
html_static_path = ["static"]
html_css_files = ["site.css"]
html_js_files = [("sliders.js", {"defer": "defer"})]

CONTENTS = """
```{toctree}
:hidden:
About the course <self>
```

```{toctree}
:hidden:
:glob:
:caption: Lessons
notebooks/*
```

```{toctree}
:hidden:
:glob:
:caption: Manual
docs/field-guide*
docs/glossary
docs/diagnos*
docs/draw
docs/install
docs/progress
docs/workshop
docs/hosting
docs/figures
docs/*
data/README
data/cases/README
CHANGELOG
```
"""


def _launch_links(lesson):
    """Empty until the repository has a public address."""
    if not (repository := public_repository()):
        return ""
    urls = {
        "Open in Colab": repository.colab_url(lesson),
        "Run on Binder": repository.binder_url(lesson),
    }
    links = " ".join(f'<a href="{url}">{label}</a>' for label, url in urls.items() if url)
    return f'<p class="launch">{links}</p>'


html_context = {"launch_links": _launch_links(FIRST_LESSON)}


def _adapt(_, name, source):
    if name == root_doc:
        # A badge is a picture from the network, so its words take its place.
        readme = re.sub(r"\[!(\[[^]]*\])\(https?:[^)]*\)\](\([^)]*\))", r"\1\2", source[0])
        source[0] = with_local_lessons(readme) + CONTENTS
    if not name.startswith("notebooks/"):
        return
    notebook = json.loads(source[0])
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            # JupyterLab keeps a heading's capitals in its anchor, and MyST doesn't.
            anchor = re.compile(r"\]\((\w+\.ipynb)?#[\w-]+\)")
            cell["source"] = anchor.sub(lambda link: link[0].lower(), "".join(cell["source"]))
    lesson = name.removeprefix("notebooks/")
    title, _, rest = notebook["cells"][0]["source"].partition("\n")
    notebook["cells"][0]["source"] = f"{title}\n\n{_launch_links(lesson)}\n\n{rest}"
    put_sliders_in(lesson, notebook)
    source[0] = json.dumps(notebook)


def _number_cells(_, document):
    """Tracebacks and the diagnosis name a cell by this number."""
    for cell in document.findall(nodes.container):
        if cell.get("nb_element") == "cell_code" and cell.children and cell["exec_count"]:
            label = f'<div class="cell-number">In[{cell["exec_count"]}]</div>'
            cell.insert(0, nodes.raw("", label, format="html"))


def _write_formula(writer, node):
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))
    app.connect("doctree-read", _number_cells)
    # Before myst-nb's own handlers.
    app.connect("source-read", _adapt, priority=100)
