"""Builds the lessons and the docs into a static site, and checks its links.

python -m tools.build_site [FOLDER] [--phone]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sphinx.cmd.build import build_main

from tools.lab import browser_page

ROOT = Path(__file__).resolve().parents[1]
PHONE = {"width": 360, "height": 740}


class _Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors = {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attrs if name in ("href", "src") and value]
        self.anchors |= {value for name, value in attrs if name == "id" and value}


def broken_links(site: Path) -> Iterator[str]:
    pages = {path.resolve(): _Page(path) for path in site.rglob("*.html")}
    for path, page in pages.items():
        for link in page.links:
            parts = urlsplit(link)
            if parts.scheme or parts.netloc:
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            anchor = unquote(parts.fragment)
            if not target.exists() or (target in pages and anchor not in pages[target].anchors):
                yield f"{path.relative_to(site.resolve())}: {link}"


def phone_faults(site: Path) -> Iterator[str]:
    """Pages that are wider than a phone's screen, or that fetch something from the network."""
    with browser_page() as page:
        page.context.set_offline(True)
        page.set_viewport_size(PHONE)
        asked: list[str] = []
        page.on("request", lambda request: asked.append(request.url))
        for path in sorted(site.rglob("*.html")):
            # The slides and the handout are not for phones.
            if "_downloads" in path.parts:
                continue
            asked.clear()
            page.goto(path.resolve().as_uri())
            page.evaluate("document.querySelectorAll('details').forEach((box) => box.open = true)")
            width = page.evaluate("document.documentElement.scrollWidth")
            if width > PHONE["width"]:
                yield f"{path.relative_to(site)} is {width} pixels wide"
            for url in asked:
                if url.startswith("http"):
                    yield f"{path.relative_to(site)} fetches {url}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build" / "site")
    parser.add_argument("--phone", action="store_true", help="also try each page in chromium")
    arguments = parser.parse_args()
    site = arguments.folder
    with tempfile.TemporaryDirectory() as cache:
        options = ["-q", "--fail-on-warning", "-c", str(ROOT / "docs"), "-d", cache]
        if build_main([*options, str(ROOT), str(site)]):
            sys.exit("Sphinx had warnings or errors.")
    if broken := list(broken_links(site)):
        sys.exit("Broken links:\n" + "\n".join(broken))
    if arguments.phone and (faults := list(phone_faults(site))):
        sys.exit("On a phone with no network:\n" + "\n".join(faults))
    print(f"Open {site / 'index.html'}")


if __name__ == "__main__":
    main()
