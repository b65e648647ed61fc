"""The download, against a server on this machine that serves drawings as the data set."""

import http.server
import io
import re
import threading
import zipfile

import pytest

from autograd_clinic import cli
from autograd_clinic.datasets import bccd
from autograd_clinic.datasets.smears import write_smears


def archive_of(folder):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, f"BCCD_Dataset-{bccd.COMMIT}/{path.relative_to(folder).as_posix()}")
    return content.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        if self.server.length:  # GitHub gives none.
            self.send_header("Content-Length", self.server.length)
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def published(tmp_path):
    folder = write_smears(tmp_path / "published", 2, 1)
    (folder / "LICENSE").write_text("terms")
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "caché"
    monkeypatch.setattr("pooch.os_cache", lambda _: folder)
    monkeypatch.delenv(bccd.VARIABLE)
    return folder


@pytest.fixture
def server(published, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.length, server.requests = 200, None, 0
        server.content = archive_of(published)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(bccd, "ADDRESS", f"http://127.0.0.1:{server.server_port}/set.zip")
        monkeypatch.setattr(bccd, "CHECKSUM", bccd.checksum(published))
        yield server
        server.shutdown()


def test_the_first_use_downloads_with_a_progress_bar_and_the_second_does_not(server, cache, capsys):
    assert bccd.bccd_folder() == cache
    assert re.search(r"BCCD: .* [1-9][\d.]*k/8.00M", capsys.readouterr().err)
    assert bccd.bccd_folder() == cache and server.requests == 1
    assert [path.name for path in cache.iterdir()] == ["BCCD"] and bccd.is_bccd(cache)
    assert (cache / "BCCD" / "LICENSE").read_text() == "terms"


def cut_off(server, _):
    server.length, server.content = len(server.content), server.content[:2000]


def with_another_label(server, published):
    next(published.rglob("*.xml")).write_text("<annotation/>")
    server.content = archive_of(published)


def closed(server, _):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cut_off, "the connection broke off"),
        (lambda server, _: setattr(server, "content", server.content[:2000]), "damaged"),
        (lambda server, _: setattr(server, "content", b"<html>Log in to the Wi-Fi"), "damaged"),
        (lambda server, _: setattr(server, "status", 404), "the error 404"),
        (with_another_label, "checksum is wrong"),
        (closed, "no network"),
    ],
)
def test_a_failed_download_says_why_and_what_to_do_and_leaves_nothing(
    server, published, cache, spoil, cause
):
    spoil(server, published)
    with pytest.raises(bccd.DataError, match=f"{cause}.*try again.*{bccd.VARIABLE}"):
        bccd.bccd_folder()
    assert not list(cache.iterdir())


def test_an_interrupted_download_leaves_nothing_and_the_next_one_works(server, cache, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "extractall", lambda *_: exec("raise KeyboardInterrupt"))
        bccd.bccd_folder()
    assert not list(cache.iterdir()) and bccd.is_bccd(bccd.bccd_folder())


def test_labels_that_the_learner_has_changed_are_kept(server, cache):
    label = next(bccd.bccd_folder().rglob("*.xml"))
    label.write_text("<annotation/>")
    with pytest.raises(bccd.DataError, match="differs from the published set"):
        bccd.bccd_folder()
    assert label.read_text() == "<annotation/>" and server.requests == 1


def test_the_variable_names_a_folder_to_use_instead(server, published, cache, monkeypatch):
    monkeypatch.setenv(bccd.VARIABLE, str(published))
    assert bccd.bccd_folder() == published
    monkeypatch.setenv(bccd.VARIABLE, str(published / "BCCD"))
    with pytest.raises(bccd.DataError, match="the folder that holds BCCD/"):
        bccd.bccd_folder()
    assert not server.requests and not cache.exists()


def test_a_copy_as_windows_or_a_mac_saves_it_is_the_same_set(published):
    before, split = bccd.checksum(published), published / "BCCD/ImageSets/Main/trainval.txt"
    split.write_bytes(b"\xef\xbb\xbf" + split.read_text().replace("\n", "\r\n").encode())
    (published / "BCCD/JPEGImages/._smear_000.jpg").write_bytes(b"resource fork")
    assert bccd.checksum(published) == before


def test_drawings_never_pass_for_bccd():
    assert not bccd.is_bccd(bccd.bccd_folder())


def test_the_command(server, tmp_path, capsys):
    assert cli.main(["download", str(tmp_path / "stick")]) == 0 and bccd.is_bccd(tmp_path / "stick")
    (tmp_path / "file").touch()
    assert cli.main(["download", str(tmp_path / "file")]) == 2
    assert "can't be saved in" in capsys.readouterr().err
