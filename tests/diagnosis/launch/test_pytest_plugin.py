"""`pytest --diagnose`."""

import sys
from importlib.metadata import entry_points
from xml.etree import ElementTree

import pytest

PLUGIN = "autograd_diagnosis.launch.pytest_plugin"
TESTS = """
import multiprocessing, sys, unittest
import pytest, training

def test_right(): training.right()
def test_loud(): training.loud()
def test_silent(): training.silent()
def test_leak(): training.leaking(30)
def test_no_pytorch(): assert 1 == 2
def test_skipped(): pytest.skip()

def test_assertion():
    training.silent()
    assert 1 == 2

def test_expected_error():
    with pytest.raises(RuntimeError):
        training.loud()

@pytest.mark.no_diagnose
def test_unwatched(): training.silent()

@pytest.mark.xfail(strict=True)
def test_known(): training.silent()

@pytest.fixture
def trained(): training.loud()
def test_fixture(trained): pass

@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_worker():
    worker = multiprocessing.get_context("fork").Process(target=training.silent)
    worker.start()
    worker.join()

class Old(unittest.TestCase):
    def test_case_loud(self): training.loud()
    def test_case_silent(self): training.silent()
"""
# The outcome of each test, and the cause that its text must name.
EXPECTED = {
    "test_right": ("passed", None),
    "test_loud": ("failure", "carried-state"),
    "test_silent": ("failure", "inplace-op"),
    "test_leak": ("failure", "accumulated-loss"),
    "test_no_pytorch": ("failure", None),
    "test_skipped": ("skipped", None),
    "test_assertion": ("failure", "inplace-op"),
    "test_expected_error": ("passed", None),
    "test_unwatched": ("passed", None),
    "test_known": ("skipped", None),
    "test_fixture": ("error", "carried-state"),
    "test_worker": ("failure", "inplace-op") if sys.platform == "linux" else ("skipped", None),
    "test_case_loud": ("failure", "carried-state"),
    "test_case_silent": ("failure", "inplace-op"),
}


def run_pytest(project, *words):
    words = ["-m", "pytest", "-p", PLUGIN, "--strict-markers", *words]
    return project.python(*words, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["-p", "xdist.plugin", "-n", "1"], marks=pytest.mark.slow)],
    ids=len,
)
def test_explains_failures_and_fails_silent_faults(project, options):
    project.write("test_training.py", TESTS)
    done = run_pytest(project, "--diagnose", "--junitxml=results.xml", *options)
    results = {}
    for case in ElementTree.parse(project.folder / "results.xml").iter("testcase"):
        outcome, text = next(((one.tag, one.text or "") for one in case), ("passed", ""))
        report = text.partition("Diagnosis: ")[2]
        assert not report or "# culprit" in report
        results[case.get("name")] = outcome, report.split()[0] if report else None
    assert results == EXPECTED
    assert done.returncode == 1 and "autograd-clinic watched" in done.stdout
    assert "__torch_function__" not in done.stdout


@pytest.mark.parametrize("options", [[], ["--diagnose"]], ids=len)
def test_does_not_import_pytorch(project, options):
    project.write(
        "test_plain.py",
        """
        import pytest, sys
        @pytest.mark.no_diagnose
        def test_marked(): pass
        def test_plain(): assert "torch" not in sys.modules
        """,
    )
    done = run_pytest(project, *options)
    assert done.returncode == 0
    assert ("saw no backward call" in done.stdout) == bool(options)


@pytest.mark.parametrize("option, status", [("--diagnose", 0), ("--diagnose-strict", 1)])
@pytest.mark.slow
def test_a_remark_fails_a_test_only_under_strict(project, option, status):
    project.write(
        "test_detach.py",
        """
        import torch
        def test_plain(): pass
        def test_detached():
            first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
            (first.detach() * second).backward()
            torch.optim.SGD([first, second]).step()
        """,
    )
    done = run_pytest(project, option)
    assert done.returncode == status and ("1 failed, 1 passed" in done.stdout) == bool(status)


@pytest.mark.slow
def test_an_untested_pytorch_is_no_failure_under_strict(project):
    project.write(
        "test_newer.py",
        """
        import torch
        torch.__version__ = "3.0.0"
        def test_backward():
            torch.ones(1, requires_grad=True).exp().backward()
        """,
    )
    done = run_pytest(project, "--diagnose-strict", "-rP")
    assert done.returncode == 0 and "not tested on PyTorch 3.0.0" in done.stdout


def test_pytest_finds_the_plugin():
    assert PLUGIN in [entry.value for entry in entry_points(group="pytest11")]
