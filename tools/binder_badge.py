"""Publish README.md: write its Binder and Colab badges, and point its lessons at the site.

It needs only the standard library, so that it runs before anything is installed.
"""

import argparse
import re
import sys

if __package__:
    from tools.addresses import ROOT, Repository, remote_address
else:
    from addresses import ROOT, Repository, remote_address

BINDER_LOGO = "https://mybinder.org/badge_logo.svg"
COLAB_LOGO = "https://colab.research.google.com/assets/colab-badge.svg"
_BINDER_BADGE, _COLAB_BADGE = (
    rf"\[!\[[^]]*\]\({re.escape(logo)}\)\]\([^)]*\)" for logo in (BINDER_LOGO, COLAB_LOGO)
)
_NOTE = re.compile(r"^- The repository has no public address yet\b.*\n?(?:  .*\n?)*", re.MULTILINE)
_LESSON_HERE = re.compile(r"(?<=\]\()notebooks/(\w+)\.ipynb(#[^)]*)?(?=\))")
_LESSON_ON_A_SITE = re.compile(r"(?<=\]\()https://[\w-]+\.github\.io/[^)]*?notebooks/(\w+)\.html")


def with_local_lessons(readme: str) -> str:
    """Takes the lessons' links back from the site, whatever its address was."""

    def local(link: re.Match[str]) -> str:
        path = f"notebooks/{link[1]}.ipynb"
        # Other courses have such sites too.
        return path if (ROOT / path).exists() else link[0]

    return _LESSON_ON_A_SITE.sub(local, readme)


def published(readme: str, repository: Repository, ref: str = "HEAD") -> str:
    """The same, whether `readme` was published before, and wherever."""
    readme = _with_badges(_NOTE.sub("", with_local_lessons(readme)), repository, ref)
    if site := repository.site_url():
        # The site's anchors are in lower case.
        readme = _LESSON_HERE.sub(
            lambda link: f"{site}notebooks/{link[1]}.html{(link[2] or '').lower()}", readme
        )
    return readme


def _with_badges(readme: str, repository: Repository, ref: str) -> str:
    """Where Binder's badge stands, or else under the title."""
    badges = f"[![Open the course on Binder]({BINDER_LOGO})]({repository.binder_url(ref=ref)})"
    if colab := repository.colab_url():
        badges += f" [![Open the course in Colab]({COLAB_LOGO})]({colab})"
    readme = re.sub(f" ?{_COLAB_BADGE}", "", readme)
    if re.search(_BINDER_BADGE, readme):
        return re.sub(_BINDER_BADGE, lambda _: badges, readme)
    newline = "\r\n" if "\r\n" in readme else "\n"
    title, _, rest = readme.partition(newline)
    return f"{title}{newline * 2}{badges}{newline}{rest}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("address", nargs="?", help="such as https://github.com/OWNER/NAME")
    source.add_argument("--remote", default="origin", help="take this remote's; default: origin")
    parser.add_argument(
        "--ref", default="HEAD", help="Binder's tag or branch; a workshop uses a tag"
    )
    options = parser.parse_args()

    address = remote_address(options.remote) if options.address is None else options.address
    if not address and options.address is None:
        sys.exit(f"No remote is named {options.remote}. Add it, or give the repository's address.")
    try:
        repository = Repository.parse(address)
    except ValueError as error:
        sys.exit(f"{error} README.md is unchanged.")
    readme = ROOT / "README.md"
    readme.write_bytes(published(readme.read_bytes().decode(), repository, options.ref).encode())

    print(f"README.md now links to:\n  Binder  {repository.binder_url(ref=options.ref)}")
    if site := repository.site_url():
        print(f"  Colab   {repository.colab_url()}\n  lessons {site}")
        print('On GitHub, set Settings > Pages > Source to "GitHub Actions". Then commit and push.')
        print("Colab and the lessons' links work once the workflow has passed on main.")
    else:
        print("There is no Colab badge, and the lessons' links stay in the repository:")
        print(
            "Colab opens notebooks only from GitHub, and only GitHub's workflow publishes the site."
        )


if __name__ == "__main__":
    main()
