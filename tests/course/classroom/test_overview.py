import re

import pytest

from autograd_clinic.classroom import progress_file
from autograd_clinic.classroom.overview import overview


@pytest.fixture
def shown(tmp_path):
    return lambda: overview(tmp_path)["text/html"]


def test_from_nothing_to_a_link_to_go_on(tmp_path, shown):
    assert "No exercise had been checked" in shown()
    progress_file.append(tmp_path, "02.1", True)
    progress_file.append(tmp_path, "02.2", False, "<script>")
    html = shown()
    assert 'Go on in <a href="02_hourglass.ipynb">' in html and "<script>" not in html
    assert 'title="02.1 solved"' in html and 'title="02.2 tried"' in html


def test_damage_is_said_and_the_rest_is_shown(tmp_path, shown):
    (tmp_path / progress_file.NAME).write_bytes(b"\0\0")
    progress_file.append(tmp_path, "02.1", True)
    assert "left out: 1." in shown() and "02.1 solved" in shown()


def test_a_file_that_cannot_be_read_is_said(tmp_path, shown):
    (tmp_path / progress_file.NAME).mkdir()
    assert "not a plain file" in shown()


def test_a_lesson_beyond_the_sixth_is_listed_once_it_is_begun(tmp_path, shown):
    progress_file.append(tmp_path, "08.1", True)
    html = shown()
    assert "06.1 not tried" in html and "08.1 solved" in html and "07.1" not in html


def test_a_repair_after_a_lesson_does_not_raise_the_entry_score(tmp_path):
    for number in ("entry.1", "01.1", "entry.2", "entry.3"):
        progress_file.append(tmp_path, number, True)
    html, text = overview(tmp_path).values()
    assert "entry.1 solved" in html and "entry.2 solved" not in html
    assert re.search(r"Entry test +\+\.\. +1 of 3", text)
