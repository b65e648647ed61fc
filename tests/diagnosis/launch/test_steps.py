"""`--steps N` ends a job between two steps, and runs none of the program's exit code."""

import sys
import time

import psutil
import pytest

linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads /proc")
slow = pytest.mark.slow
LEAK = [("accumulated-loss", [])]
SHORT_GRACE = "import autograd_diagnosis.launch.stopping as s; s.GRACE_SECONDS = 1\n"

# Every way in which a process may save on its way out. Each leaves a file named `saved...`.
GUARDED = """
import atexit, contextlib, os, signal

def save(*args):
    open(f"saved-{os.getpid()}", "w").close()

@contextlib.contextmanager
def saving_at_exit():
    open(f"pid-{os.getpid()}", "w").close()
    atexit.register(save)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, save)
    try:
        yield
    finally:
        save()

def train(*args):
    import training
    with saving_at_exit():
        training.leaking(10**9)
"""
STARTS = {
    "itself": "guarded.train()",
    "bare except": "while True:\n        try: guarded.train()\n        except: guarded.save()",
    "endless thread": "threading.Thread(target=threading.Event().wait).start(); guarded.train()",
    "fork": "mp.get_context('fork').Process(target=guarded.train).start(); mp.Queue().get()",
    "spawn": "import torch; torch.multiprocessing.spawn(guarded.train, nprocs=2)",
    "pool": "mp.get_context('spawn').Pool(1).map(guarded.train, [0])",
    "shell": 'subprocess.run(f\'trap "touch saved" EXIT; {python} -c "{code}"\', shell=True)',
    "exec": "os.execv(python, [python, '-c', code])",
    "torchrun": "from torch.distributed import run; run.main([*torchrun, python, '-c', code])",
}
MARKS = {"fork": [linux], "shell": [linux], "exec": [linux], "torchrun": [linux, slow]}
MARKS |= dict.fromkeys(["bare except", "endless thread", "pool"], [slow])


@pytest.mark.parametrize("start", [pytest.param(key, marks=MARKS.get(key, [])) for key in STARTS])
def test_no_process_runs_exit_code_and_none_is_left(project, start):
    project.write("guarded.py", GUARDED)
    project.write(
        "train.py",
        "import multiprocessing as mp, os, subprocess, sys, threading, guarded\n"
        "python, code = sys.executable, 'import guarded; guarded.train()'\n"
        "torchrun = ['--nproc-per-node=2', '--local-addr=127.0.0.1', '--rdzv-backend=c10d',\n"
        "            '--rdzv-endpoint=127.0.0.1:0', '--no-python']\n"
        "if __name__ == '__main__':\n"
        "  with guarded.saving_at_exit():\n"
        f"    {STARTS[start]}\n",
    )
    done = project.diagnose("--steps", "30", "train.py", TMPDIR=str(project.folder))
    assert done.returncode == 1 and "--steps 30" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and "leaked" not in done.stderr
    assert [cause for cause, _ in project.findings()] == ["accumulated-loss"]
    report = project.report()
    assert (report["steps"], report["ending"], report["remarks"]) == (30, "steps", [])
    assert not [*project.folder.glob("saved*"), *project.folder.glob("autograd-clinic-*")]
    pids = {int(path.name[4:]) for path in project.folder.glob("pid-*")}
    # A process that was killed closes its pipes a moment before it is gone.
    deadline = time.monotonic() + 60
    while alive(pids) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert pids and not alive(pids)


def alive(pids):
    found = psutil.process_iter(["status"])
    return [one for one in found if one.pid in pids and one.info["status"] != "zombie"]


def test_a_clean_job_ends_with_status_0_and_all_that_it_printed(project):
    project.write("train.py", "import training\nprint('started')\ntraining.right(10**9)")
    done = project.diagnose("--steps", "4", "train.py")
    assert (done.returncode, done.stdout) == (0, "started\n") and "no finding" in done.stderr
    assert (project.report()["steps"], project.report()["ending"]) == (4, "steps")


def test_a_shorter_job_just_ends(project):
    project.write("train.py", "import training\ntry: training.right(3)\nfinally: print('saved')")
    done = project.diagnose("--steps", "4", "train.py")
    assert (done.returncode, done.stdout, project.report()["ending"]) == (0, "saved\n", "completed")


@linux
@pytest.mark.parametrize("saver", ["threading.Thread", "multiprocessing.Process"])
@pytest.mark.slow
def test_a_save_in_the_background_is_finished(project, saver):
    """It takes longer than the grace, which a log that keeps growing does not get."""
    project.write(
        "train.py",
        SHORT_GRACE
        + f"""
import itertools, multiprocessing, os, threading, time, training

def write(name, part, parts):
    with open(name, "wb", buffering=0) as file:
        for _ in parts:
            file.write(part)
            time.sleep(0.1)

{saver}(target=write, args=["last.pt", b"\\0", range(30)], daemon=True).start()
{saver}(target=write, args=["log.txt", b"line", itertools.count()], daemon=True).start()
while not (os.path.exists("last.pt") and os.path.exists("log.txt")):
    time.sleep(0.01)
training.right(10**9)
""",
    )
    done = project.diagnose("--steps", "2", "train.py")
    assert done.returncode == 0 and (project.folder / "last.pt").read_bytes() == bytes(30)
    assert "log.txt open" in done.stderr and "last.pt open" not in done.stderr


ACCUMULATING = """
import itertools, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in itertools.count(1):
    model(torch.randn(2, 4)).square().mean().div({batches}).backward()
    if batch % {batches} == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_steps_are_updates_however_many_batches_each_takes(project):
    project.write("train.py", ACCUMULATING.format(batches=128))
    assert project.diagnose("--steps", "3", "train.py").returncode == 0
    report = project.report()
    assert (report["steps"], report["backward_calls"], report["remarks"]) == (3, 384, [])


@pytest.mark.slow
def test_a_run_that_reached_no_update_says_so_and_how_to_reach_one(project):
    project.write("train.py", ACCUMULATING.format(batches=1100))
    done = project.diagnose("--steps", "3", "train.py")
    assert "no finding" not in done.stderr and "as --steps" not in done.stderr
    assert "No training step was checked" in done.stderr
    assert "give --steps their number" in project.report()["remarks"][0]


def test_a_loop_that_clears_its_gradients_and_never_updates_ends_soon(project):
    code = ACCUMULATING.format(batches=1).replace("optimizer.step()", "pass")
    project.write("train.py", code)
    assert project.diagnose("--steps", "5", "train.py").returncode == 1
    report = project.report()
    assert report["findings"][0]["cause"] == "missing-step" and report["backward_calls"] < 100


SLOW_LAST_WRITE = """
import os, pathlib, time, training
import autograd_diagnosis.launch.job as job

def save_slowly(path, content, save=job.save_report):
    if content["steps"] == 3:
        # As another worker would, which has finished first.
        job.Job.join(pathlib.Path(os.environ["AUTOGRAD_CLINIC_JOB"])).mark_steps_done()
        time.sleep(1)
    save(path, content)

job.save_report = save_slowly
training.right(10**9)
"""


def test_a_slow_worker_does_not_replace_the_final_report(project):
    project.write("worker.py", SLOW_LAST_WRITE)
    # The job stays alive after its report, for long enough that the worker writes.
    project.write(
        "train.py",
        "import subprocess, sys\n"
        "import autograd_diagnosis.launch.steps as steps, time\n"
        "steps.wait_for_saves = lambda *args: time.sleep(1.5)\n"
        "subprocess.run([sys.executable, 'worker.py'])",
    )
    assert project.diagnose("--steps", "3", "train.py").returncode == 0
    assert (project.report()["steps"], project.report()["ending"]) == (3, "steps")
