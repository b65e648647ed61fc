"""`autograd-clinic diagnose`: its options, its report and its exit status."""

import json
import os
import signal
import sys

import pytest

from autograd_diagnosis import launch

BROKEN = """\
import torch
w = torch.ones(3, requires_grad=True)
kept = w.exp()
for _ in range(2):
    kept = kept * w
    kept.sum().backward()
"""
QUIET = """\
import torch
y = torch.ones(3, requires_grad=True).exp()
y.data.zero_()
y.sum().backward()
"""


@pytest.fixture
def run(project, main):
    def run_script(code, *options, arguments=()):
        project.write("train.py", code)
        return main(*options, "train.py", *arguments)

    return run_script


def test_reports_under_the_traceback_and_writes_json_and_picture(run, tmp_path):
    status, out, err = run(BROKEN, "--json", "report.json", "--picture", "graph.svg")
    assert (status, out) == (1, "")
    assert err.index("RuntimeError: Trying") < err.index("train.py, line 5: kept = kept * w")
    report = json.loads((tmp_path / "report.json").read_text())
    (found,) = report["findings"]
    assert (report["version"], found["cause"], found["holder"]) == (1, "carried-state", "kept")
    assert (found["culprit"]["file"], found["culprit"]["line"]) == (str(tmp_path / "train.py"), 5)
    assert "<svg" in (tmp_path / "graph.svg").read_text()


def test_json_is_written_without_findings_where_it_was_asked_for(run, tmp_path):
    assert run("import os; os.mkdir('sub'); os.chdir('sub')", "--json", "report.json")[0] == 0
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []


@pytest.mark.parametrize(
    "code, status",
    [
        ("", 0),
        ("raise SystemExit", 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("1 / 0", 1),
        ("def (", 1),
        ("raise KeyboardInterrupt", 130),
        (QUIET, 1),
        (QUIET + "raise SystemExit(0)", 1),
        (QUIET + "raise SystemExit(7)", 7),
    ],
)
def test_the_status_is_the_scripts_own_or_1_for_findings(run, code, status):
    assert run(code)[0] == status


def test_options_after_the_script_are_the_scripts(run, tmp_path):
    arguments = ["--json", "x", "--p", "-m", "-h", "--", "a b"]
    assert run("import sys; print(sys.argv[1:])", arguments=arguments)[1] == f"{arguments}\n"
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "start, encoding", [("\ufeff\n", "utf-8"), ("# coding: latin-1\n", "latin-1")]
)
def test_reads_files_as_people_save_them(run, start, encoding):
    code = start + BROKEN.replace("kept", "\xe9tat")
    err = run(code.replace("\n", "\r\n").encode(encoding))[2]
    assert "line 6: \xe9tat = \xe9tat * w\n" in err


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "name the SCRIPT"),
        (["--wrong", "train.py"], "--wrong"),
        (["missing.py"], "can't open missing.py"),
        (["."], "is a folder"),
        (["missing.ipynb"], "can't open missing.ipynb"),
        (["-m"], "name the MODULE"),
        (["--steps", "0", "train.py"], "1 or more"),
        (["--steps", "train.py"], "1 or more"),
        (["--package", "my-models", "train.py"], "not a name that Python can import"),
        (["--json", "config.json", "train.py"], "which is not a report"),
        (["--json", "other.txt", "train.py"], "which is not a report"),
        (["--json", "scan.json", "train.py"], "which is not a report"),
        (["--picture", "cat.png", "train.py"], "which is not a picture"),
        (["--p", "graph.svg", "train.py"], "ambiguous option"),
        (["--json", "empty.json", "train.py", "./empty.json"], "which the program is given"),
        (["--picture", "cat.png", "train.py", "--image=cat.png"], "which the program is given"),
        (["--json", "config.json/report.json", "train.py"], "can't write"),
        (["--json", "x" * 300, "train.py"], "can't write"),
        (["--json", ".", "train.py"], "it is a folder"),
        (["--json", "a.svg", "--picture", "a.svg", "train.py"], "the same file"),
        (["--json", "nowhere/report.json", "train.py"], "can't write"),
        (["--json", "train.py", "other.txt"], "won't write a report over"),
        (["--picture", "graph.gif", "train.py"], "must end in"),
    ],
)
def test_a_wrong_call_gets_a_plain_message(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    files = dict.fromkeys(["train.py", "other.txt", "cat.png"], "print('ran')")
    files |= {"config.json": '{"lr": 1}', "empty.json": "", "scan.json": '{"findings": []}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert launch.main(words) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
    out, err = capsys.readouterr()
    assert out == "" and message in err and "Traceback" not in err


def test_an_earlier_report_is_replaced_before_the_program_starts(run, project):
    run(QUIET, "--json", "report.json")
    assert len(project.report()["findings"]) == 1 and project.report()["ending"] == "completed"
    meanwhile = json.loads(run("print(open('report.json').read())", "--json", "report.json")[1])
    assert (meanwhile["findings"], meanwhile["ending"]) == ([], "running")


@pytest.mark.skipif(sys.platform == "win32", reason="no /dev/stdout")
def test_json_can_go_to_a_pipe(project):
    project.write("train.py", "")
    done = project.python(*project.command[1:], "--json", "/dev/stdout", "train.py")
    assert json.loads(done.stdout)["ending"] == "completed"


def test_an_error_that_the_program_turns_into_an_exit_is_explained(run, project):
    code = "import sys, training\ntry: training.loud()\nexcept Exception: sys.exit(3)"
    assert run(code, "--json", "report.json")[0] == 3
    assert project.findings() == [("carried-state", [])]
    assert project.report()["ending"] == "failed"


def test_leaves_nothing_behind(run, tmp_path):
    def state():
        return dict(os.environ), list(sys.meta_path), signal.getsignal(signal.SIGTERM)

    run(QUIET)
    before = state()
    folder = run("import os; print(os.environ['AUTOGRAD_CLINIC_JOB'])")[1].strip()
    assert state() == before and os.path.isabs(folder) and not os.path.exists(folder)


@pytest.mark.parametrize(
    "code",
    [
        "class Log:\n    def write(self, text): pass\nsys.stdout = sys.stderr = Log()",
        "sys.stdout = sys.stderr = None",
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stderr = io.TextIOWrapper(sys.stderr.detach())",
    ],
)
def test_reports_whatever_the_program_did_to_its_streams(project, code):
    project.write("train.py", f"import io, sys\n{code}")
    done = project.diagnose("train.py")
    assert done.returncode == project.python("train.py").returncode
    assert "did not import PyTorch" in done.stderr and "Traceback" not in done.stderr
    assert project.report()["ending"] == "completed"


@pytest.mark.parametrize("options, status", [((), 0), (("--strict",), 1)])
def test_a_remark_fails_only_under_strict(run, options, status):
    program = """\
        import torch
        first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
        (first.detach() * second).backward()
        torch.optim.SGD([first, second]).step()
    """
    code, _, err = run(program, *options)
    assert code == status and "line 3 detaches" in " ".join(err.split())
    assert run(program.replace(".detach()", ""), *options)[0] == 0


def test_an_untested_pytorch_is_no_failure_under_strict(run, monkeypatch):
    monkeypatch.setattr("torch.__version__", "3.0.0")
    code, _, err = run(QUIET.replace("y.data.zero_()", ""), "--strict")
    assert code == 0 and "not tested on PyTorch 3.0.0" in err
