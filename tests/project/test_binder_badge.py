import re
import shutil
import subprocess
import sys

import pytest

from tools.addresses import ROOT, Repository
from tools.binder_badge import published

PAGE = "?urlpath=lab%2Ftree%2Fmy-lessons%2F00_start_here.ipynb"
GITHUB = Repository.parse("https://github.com/Owner/course")
ELSEWHERE = Repository.parse("https://example.org/owner/course")
README = """\
# Title

[Two](notebooks/02_hourglass.ipynb), `pytest notebooks/02_hourglass.ipynb`, [a guide](docs/draw.md)
[Another course](https://owner.github.io/other/notebooks/tensors.html)

- A limit.
- The repository has no public address yet. Once it has,
  this goes.

## Docs
"""


@pytest.mark.parametrize(
    ("remote", "repository"),
    [
        ("https://github.com/owner/course", "gh/owner/course"),
        ("https://www.github.com/owner/course/", "gh/owner/course"),
        ("git@github.com:owner/course.git", "gh/owner/course"),
        ("ssh://git@github.com:22/owner/course.git/", "gh/owner/course"),
        ("https://name:secret@github.com/owner/course.git", "gh/owner/course"),
        ("git@gitlab.com:group/team/course.git", "gl/group%2Fteam%2Fcourse"),
        ("https://me:secret@example.org:8443/c", "git/https%3A%2F%2Fexample.org%3A8443%2Fc.git"),
    ],
)
def test_each_form_of_remote(remote, repository):
    url = Repository.parse(remote).binder_url()
    assert url == f"https://mybinder.org/v2/{repository}/HEAD{PAGE}"


@pytest.mark.parametrize(
    "remote", ["/srv/course", "../c.git", "a.b/c", "file:///c", r"C:\course", "git@192.0.2.1:c", ""]
)
def test_a_local_remote_is_refused(remote):
    with pytest.raises(ValueError, match="not a public address"):
        Repository.parse(remote)


@pytest.mark.parametrize("path", ["owner", "owner/course/tree/main", "ow)ner/course"])
def test_a_page_of_github_that_is_no_repository_is_refused(path):
    with pytest.raises(ValueError, match="OWNER/NAME, and no more"):
        Repository.parse(f"https://github.com/{path}")


def test_on_github_there_are_two_badges_and_the_lessons_are_on_the_site():
    title, _, badges, *rest = published(README, GITHUB).split("\n")
    assert title == "# Title"
    assert re.findall(r"\)\]\((.*?)\)", badges) == [
        f"https://mybinder.org/v2/gh/Owner/course/HEAD{PAGE}",
        "https://colab.research.google.com/github/Owner/course/blob/colab/00_start_here.ipynb",
    ]
    lesson = "(https://owner.github.io/course/notebooks/02_hourglass.html)"
    expected = README.replace("(notebooks/02_hourglass.ipynb)", lesson).split("\n")
    assert rest == expected[1:6] + expected[8:]


def test_elsewhere_there_is_only_binder():
    readme = published(README, ELSEWHERE)
    assert "mybinder.org/v2/git/" in readme and "](notebooks/02_hourglass.ipynb)" in readme
    assert "colab" not in readme and "no public address" not in readme


@pytest.mark.parametrize(
    "first", ["github.com/Owner/course", "github.com/owner/owner.github.io", "example.org/c"]
)
@pytest.mark.parametrize("last", [GITHUB, ELSEWHERE], ids=["github", "elsewhere"])
def test_only_the_last_address_counts(first, last):
    for readme in README, (ROOT / "README.md").read_text(encoding="utf-8"):
        before = published(readme, Repository.parse(f"https://{first}"), "v1")
        assert published(before, last) == published(readme, last)


def test_windows_line_ends_and_a_byte_order_mark_stay():
    def from_windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    assert published(from_windows(README), GITHUB) == from_windows(published(README, GITHUB))


def test_the_real_readme_loses_its_note_and_every_link_to_githubs_viewer():
    readme = published((ROOT / "README.md").read_text(encoding="utf-8"), GITHUB)
    assert "public address" not in readme and "](notebooks/" not in readme
    lessons = re.findall(r"owner.github.io/course/(\S+)\.html", readme)
    assert lessons and all((ROOT / f"{lesson}.ipynb").exists() for lesson in lessons)


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git on PATH")
def test_the_command_on_a_bare_python(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-E", "-S", tmp_path / "tools" / "binder_badge.py", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    (tmp_path / "tools").mkdir()
    for name in "binder_badge.py", "addresses.py":
        shutil.copy(ROOT / "tools" / name, tmp_path / "tools")
    readme = tmp_path / "README.md"
    readme.write_text(README)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for arguments, reason in [([], "No remote is named origin"), (["../c"], "not a public")]:
        status, said = run(*arguments)
        assert status and reason in said and readme.read_text() == README

    for name in "origin", "fork":
        remote = ["git", "remote", "add", name, f"git@github.com:owner/{name}.git"]
        subprocess.run(remote, cwd=tmp_path, check=True)
    assert run("--ref=v1")[0] == 0 and f"gh/owner/origin/v1{PAGE})" in readme.read_text()
    assert run("--remote=fork")[0] == 0 and "gh/owner/fork/HEAD" in readme.read_text()
    status, said = run("https://me:secret@example.org/c")
    assert status == 0 and "no Colab badge" in said and "example.org" in readme.read_text()
    assert "secret" not in said + readme.read_text()
