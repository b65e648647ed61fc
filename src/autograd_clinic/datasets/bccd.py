"""Finds or downloads BCCD, the photographs of lesson 14. data/README.md has the credit."""

import codecs
import hashlib
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

VARIABLE = "AUTOGRAD_CLINIC_BCCD"
COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"
ADDRESS = f"https://github.com/Shenggan/BCCD_Dataset/archive/{COMMIT}.zip"
# Of the files, and not of the archive: GitHub may pack the same commit into other bytes.
CHECKSUM = "9b9c8c784a87b6ec7f3c13089acd16228ebde5723caeb5dc0fdce78e598a52f3"
_ABOUT_BYTES = 8_000_000
_FILES = ("Annotations/*.xml", "ImageSets/Main/*.txt", "JPEGImages/*.jpg")
_SPLITS = ("ImageSets/Main/trainval.txt", "ImageSets/Main/test.txt")


class DataError(Exception):
    """The photographs can't be had. The message is for the learner."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only hide the advice."""
        return [f"DataError: {self}"]


def bccd_folder() -> Path:
    """A folder that holds `BCCD/`: AUTOGRAD_CLINIC_BCCD, or else the cache, filled on first use."""
    if not (named := os.environ.get(VARIABLE)):
        return download()
    folder = Path(named).expanduser().absolute()
    for split in _SPLITS:
        if not (folder / "BCCD" / split).is_file():
            raise DataError(
                f"{VARIABLE} names {folder}, which has no BCCD/{split}. Give it the folder that "
                "holds BCCD/, or unset it to download the photographs."
            )
    return folder


def is_bccd(folder: Path) -> bool:
    """Whether `folder/BCCD` has the real set's photographs, labels and splits, unchanged."""
    return checksum(folder) == CHECKSUM


def checksum(folder: Path) -> str:
    """The same for a copy whose text files git or an editor has given other line ends."""
    root, digest = folder / "BCCD", hashlib.sha256()
    files = {path.relative_to(root).as_posix() for kind in _FILES for path in root.glob(kind)}
    for name in sorted(name for name in files if "/." not in name):
        content = (root / name).read_bytes()
        if not name.endswith(".jpg"):
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(content)}\n".encode() + content)
    return digest.hexdigest()


def download(folder: Path | None = None) -> Path:
    """Puts `BCCD/` and its licence in `folder`, or in the user's cache: all of it, or nothing."""
    import pooch
    from tqdm import tqdm

    folder = folder or Path(pooch.os_cache("autograd-clinic"))
    if is_bccd(folder):
        return folder
    if os.path.lexists(folder / "BCCD"):
        # It may hold labels that the learner has corrected.
        raise DataError(
            f"{folder / 'BCCD'} differs from the published set. Delete or rename it, to download "
            f"it again. To use it as it is, set {VARIABLE} to {folder}."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as draft:
            archive = Path(draft, "bccd.zip")
            with tqdm(
                desc="BCCD", total=_ABOUT_BYTES, unit="B", unit_scale=True, leave=False
            ) as bar:
                # GitHub sends no size, and pooch would then reset a bar of its own to 0.
                progress = SimpleNamespace(update=bar.update, reset=bar.refresh, close=bar.close)
                pooch.HTTPDownloader(progress, timeout=30)(ADDRESS, str(archive), None)
            with zipfile.ZipFile(archive) as files:
                files.extractall(draft)
            unpacked = Path(draft, f"BCCD_Dataset-{COMMIT}")
            if not is_bccd(unpacked):
                raise zipfile.BadZipFile("its checksum is wrong")
            (unpacked / "LICENSE").rename(unpacked / "BCCD" / "LICENSE")
            (unpacked / "BCCD").rename(folder / "BCCD")
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        if not is_bccd(folder):  # Another kernel may have been quicker.
            raise DataError(_advice(error, folder)) from None
    return folder


def _advice(error: Exception, folder: Path) -> str:
    import requests

    if isinstance(error, requests.ConnectionError | requests.Timeout):
        cause = "there is no network, or a proxy or firewall is in the way"
    elif isinstance(error, requests.HTTPError):
        cause = f"the server answered with the error {getattr(error.response, 'status_code', '')}"
    elif isinstance(error, requests.RequestException):
        cause = "the connection broke off"
    elif isinstance(error, OSError):
        cause = f"they can't be saved in {folder} ({error.strerror})"
    else:
        cause = f"the download is damaged ({error})"
    return (
        f"Can't get the photographs: {cause}. Nothing was kept, so you can try again. Or fetch "
        f"{ADDRESS} another way, unpack it, and set {VARIABLE} to the folder that holds BCCD/."
    )
