"""Keeps the tester's own settings away from the tests, the lessons and the programs they start."""

import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from autograd_clinic.datasets.smears import write_smears

_empty = tempfile.mkdtemp(prefix="autograd-clinic-tests-")
atexit.register(shutil.rmtree, _empty, ignore_errors=True)

for name in ("BINDER_REPO_URL", "JUPYTER_PATH", "JUPYTER_TOKEN", "MPLBACKEND", "PYTHONWARNINGS"):
    os.environ.pop(name, None)
# No start-up script, kernel or extension of the user's, and nothing written into their folders.
for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"):
    os.environ[name] = os.path.join(_empty, name.lower())
# A proxy can't reach the servers that the tests start.
direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", "localhost", direct]))
os.environ["MATPLOTLIBRC"] = os.devnull
# The last digits of a result depend on the number of threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["AUTOGRAD_CLINIC_DEVICE"] = "cpu"
# Lesson 14 gets drawings in place of its photographs, so that no test needs the network.
os.environ["AUTOGRAD_CLINIC_BCCD"] = str(write_smears(Path(_empty, "smears"), 16, 4, flawed=2))
# A shell starts a background job with Ctrl-C ignored, and some tests interrupt what they start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def needs_browser():
    """Skips a test where there is no browser, but never in CI."""
    from tools.lab import find_browser

    if not find_browser():
        stop = pytest.fail if os.environ.get("AUTOGRAD_CLINIC_REQUIRE_BROWSER") else pytest.skip
        stop("there is no chromium or chrome on PATH")
