"""Set up Autograd Clinic in .venv if that is needed, then:

python run.py             open your copy of the course (options: --no-browser, --port N)
python run.py test [...]  run the tests; the other arguments go to pytest
python run.py setup       stop there, with the tools for tests and docs installed too
python run.py download    save the packages and the photographs in wheels/, to work offline
"""

# Standard library only, in syntax that Python 2.7 can parse: it must get as far as saying
# that it is too old. That is why the types are in comments.

import glob
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig

TORCH = "torch==2.13.0"
# What that release has wheels for.
OLDEST_PYTHON, NEWEST_PYTHON = (3, 10), (3, 14)
OLDEST_MACOS, OLDEST_GLIBC = (14, 0), (2, 28)
# Windows allows 259 characters in a path. .venv and that release's deepest file take 192.
LONGEST_ROOT = 67
CONSTRAINTS = "constraints.txt"
CPU_INDEX = os.environ.get("AUTOGRAD_CLINIC_TORCH_INDEX", "https://download.pytorch.org/whl/cpu")

ROOT = os.path.dirname(os.path.abspath(__file__))
VENV = os.path.join(ROOT, ".venv")
SCRIPTS = os.path.join(VENV, "Scripts" if os.name == "nt" else "bin")
PYTHON = os.path.join(SCRIPTS, "python.exe" if os.name == "nt" else "python")
# Written last, so a set-up that was interrupted is never taken for a finished one.
STAMP = os.path.join(VENV, "set-up-finished")
# Wheels fit one system and one Python, so one memory stick may need several folders.
WHEELS = os.path.join(
    ROOT, "wheels", "{}-{}-python{}.{}".format(sys.platform, platform.machine(), *sys.version_info)
)
PHOTOGRAPHS = os.path.join(ROOT, "wheels", "bccd")

OTHER_WAYS = "Use conda-forge or Binder instead: docs/install.md has the steps."
NETWORK_TROUBLE = re.compile(
    r"Retrying \(|(Connection|Proxy|SSL|Protocol)Error|timed out|incomplete-download"
)


class Problem(Exception):
    """Something that stops the set-up. The message is for the learner."""


def main(arguments):  # type: (list[str]) -> int
    command, rest = (arguments[0], arguments[1:]) if arguments else ("", [])
    if sys.version_info < OLDEST_PYTHON:
        raise Problem(wrong_python("old"))
    if command in ("-h", "--help"):
        print(__doc__)
        return 0
    if command == "test":
        set_up(for_developers=True)
        return hand_over(pytest_arguments(rest), OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if arguments == ["setup"]:
        set_up(for_developers=True)
        print("The set-up in {} is complete.".format(VENV))
        return 0
    if arguments == ["download"]:
        download()
        set_up(for_developers=False)
        announce("The photographs of lesson 14")
        return hand_over(["autograd_clinic", "download", PHOTOGRAPHS])
    if not arguments or command.startswith("--"):
        set_up(for_developers=False)
        if os.path.isdir(os.path.join(PHOTOGRAPHS, "BCCD")):
            os.environ.setdefault("AUTOGRAD_CLINIC_BCCD", PHOTOGRAPHS)
        return hand_over(["autograd_clinic", "start", os.path.join(ROOT, "my-lessons")] + arguments)
    sys.stderr.write("run.py does not know `{}`.\n\n{}".format(" ".join(arguments), __doc__))
    return 2


def pytest_arguments(extra):  # type: (list[str]) -> list[str]
    workers = min(os.cpu_count() or 1, 4)
    # loadscope keeps all the cells of a notebook in one process, and in order.
    return ["pytest", "--nbval", "-n", str(workers), "--dist", "loadscope"] + extra


def hand_over(module_and_arguments, **variables):  # type: (list[str], str) -> int
    """Become `python -m MODULE ...` of .venv, so that it gets Ctrl-C and gives the exit status."""
    command = [PYTHON, "-m"] + module_and_arguments
    os.environ.update(variables, PATH=SCRIPTS + os.pathsep + os.environ.get("PATH", os.defpath))
    os.chdir(ROOT)
    sys.stdout.flush()
    if os.name != "nt":
        os.execv(PYTHON, command)
    # Windows has no true exec. Its Ctrl-C reaches the child as well, which decides when to end.
    child = subprocess.Popen(command)
    while True:
        try:
            return child.wait()
        except KeyboardInterrupt:
            pass


def set_up(for_developers):  # type: (bool) -> None
    target = ".[dev]" if for_developers else "."
    if os.path.exists(PYTHON) and read_stamp() in (stamp(target), stamp(".[dev]")):
        return
    check_machine()
    offline = ["--no-index", "--find-links", WHEELS] if os.path.isdir(WHEELS) else []
    announce("Setting up. This takes a few minutes and 1.5 GB of disk, the first time only.")
    if offline:
        announce("The packages come from {}, not from the network.".format(WHEELS))
    announce("[1/3] A Python environment in " + VENV)
    make_environment()
    if os.path.exists(STAMP):
        os.remove(STAMP)
    announce("[2/3] PyTorch, for the CPU")
    get_torch(["install"] + offline)
    announce("[3/3] JupyterLab and the course")
    explain(pip(["install", "--constraint", CONSTRAINTS, "--editable", target] + offline))
    with open(STAMP, "w") as file:
        file.write(stamp(target))


def download():  # type: () -> None
    check_machine()
    make_environment()
    # Under another name until it is whole, since set_up trusts a folder named WHEELS.
    partial = WHEELS + ".partial"
    announce("[1/2] PyTorch, for the CPU")
    pin = get_torch(["download", "--dest", partial])
    announce("[2/2] Everything else")
    # hatchling and editables install the course itself.
    wanted = ["--constraint", CONSTRAINTS, pin, ".[dev]", "hatchling", "editables"]
    explain(pip(["wheel", "--wheel-dir", partial, "--find-links", partial] + wanted))
    shutil.rmtree(WHEELS, ignore_errors=True)
    os.rename(partial, WHEELS)
    with open(os.path.join(ROOT, "wheels", ".gitignore"), "w") as file:
        file.write("*\n")
    announce("The packages are in {}.\nThe set-up now needs no network.".format(WHEELS))


def stamp(target):  # type: (str) -> str
    """Changes when the requirements do, and when the checkout is moved."""
    digest = hashlib.sha256(ascii([ROOT, TORCH, target]).encode())
    for name in ("pyproject.toml", CONSTRAINTS):
        with open(os.path.join(ROOT, name), "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def read_stamp():  # type: () -> str
    if not os.path.exists(STAMP):
        return ""
    with open(STAMP) as file:
        return file.read()


def check_machine():  # type: () -> None
    """Refuse, before anything is downloaded, a Python or a machine that PyTorch doesn't fit."""
    system, processor = sys.platform, platform.machine().lower()
    if sys.version_info[:2] > NEWEST_PYTHON:
        raise Problem(wrong_python("new"))
    if sys.maxsize <= 2**32:
        raise Problem("PyTorch has no build for a 32-bit Python. Install a 64-bit Python.")
    if system == "darwin" and processor == "x86_64":
        advice = "If this Mac has an Apple chip, install an arm64 Python: this one is for Intel. "
        raise no_build("Intel Macs", advice + "If not: " + OTHER_WAYS)
    if system == "darwin" and is_before(platform.mac_ver()[0], OLDEST_MACOS):
        advice = "Update to macOS {} or newer. Or: {}".format(OLDEST_MACOS[0], OTHER_WAYS)
        raise no_build("macOS " + platform.mac_ver()[0], advice)
    # Not by the processor: Windows on ARM also runs an x64 Python, and PyTorch fits that.
    if sysconfig.get_platform() == "win-arm64":
        raise no_build("Windows on ARM", "Install Python's x64 build, or use Binder.")
    known = processor in ("x86_64", "amd64", "arm64", "aarch64")
    if system not in ("linux", "darwin", "win32") or not known:
        raise no_build("{} {}".format(system, processor), OTHER_WAYS)
    library, release = platform.libc_ver()
    if library == "glibc" and is_before(release, OLDEST_GLIBC):
        raise no_build("a Linux with glibc " + release, OTHER_WAYS)
    if system == "win32" and len(ROOT) > LONGEST_ROOT and not windows_has_long_paths():
        raise Problem(
            "This folder's path has {} characters, and Windows can't unpack PyTorch past {}.\n"
            "Move the folder to a short path, such as C:\\autograd-clinic, or turn on long paths:\n"
            "docs/install.md has the command.".format(len(ROOT), LONGEST_ROOT)
        )


def wrong_python(age):  # type: (str) -> str
    oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_PYTHON, NEWEST_PYTHON))
    command = ("py -" if os.name == "nt" else "python") + newest
    return (
        "Python {0} is too {1}: the course needs one from {2} to {3}.\n"
        "Try `{4} run.py`. If there is none, get Python {3} from https://www.python.org/downloads/"
    ).format(platform.python_version(), age, oldest, newest, command)


def no_build(machine, advice):  # type: (str, str) -> Problem
    return Problem("pip has no build of {} for {}.\n{}".format(TORCH, machine, advice))


def is_before(release, oldest):  # type: (str, tuple[int, int]) -> bool
    return tuple(int(number) for number in re.findall(r"\d+", release + ".0")) < oldest


def windows_has_long_paths():  # type: () -> bool
    import winreg

    place = r"SYSTEM\CurrentControlSet\Control\FileSystem"
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return winreg.QueryValueEx(key, "LongPathsEnabled")[0] == 1
    except OSError:
        return False


def make_environment():  # type: () -> None
    """Make .venv, or mend what an interrupted set-up left of it."""
    # pip writes INSTALLER after a package's files. Without its record, pip installs it again.
    for packages in ("lib/python*/site-packages", "Lib/site-packages"):
        for record in glob.glob(os.path.join(glob.escape(VENV), packages, "*.dist-info")):
            if not os.path.exists(os.path.join(record, "INSTALLER")):
                shutil.rmtree(record)
    # Only this Python has passed check_machine, so an environment of any other is made anew.
    is_same = "import platform, sys; sys.exit([sys.version, platform.machine()] != sys.argv[1:])"
    usable = succeeds([PYTHON, "-c", is_same, sys.version, platform.machine()])
    if usable and succeeds([PYTHON, "-m", "pip", "--version"]):
        return
    if usable:
        command = [PYTHON, "-m", "ensurepip"]
    else:
        # Empty the folder only if it is an environment, as it is when its Python was uninstalled.
        clear = ["--clear"] if os.path.exists(os.path.join(VENV, "pyvenv.cfg")) else []
        command = [sys.executable, "-m", "venv", VENV] + clear
    made = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if made.returncode:
        output = (made.stdout + made.stderr).strip()
        hint = "\nOn Debian and Ubuntu: sudo apt install python3-venv" * ("ensurepip" in output)
        raise Problem("{}\n\nPython could not make {}.{}".format(output, VENV, hint))


def get_torch(action):  # type: (list[str]) -> str
    """Run a pip action on the CPU build of PyTorch alone, and return the pin that it used."""
    # On Linux, PyPI's plain torch is a CUDA build of several GB.
    pin = TORCH + "+cpu" if sys.platform == "linux" else TORCH
    command = action + ["--no-deps", pin]
    errors = pip(command)
    if errors and sys.platform == "linux" and "--no-index" not in action:
        errors = pip(command + ["--index-url", CPU_INDEX])
        if "No matching distribution" in errors and NETWORK_TROUBLE.search(errors):
            raise Problem(network_message(CPU_INDEX))
    if "No matching distribution" in errors and not NETWORK_TROUBLE.search(errors):
        here = "Python {} on {}".format(platform.python_version(), platform.platform())
        raise no_build(here, OTHER_WAYS)
    explain(errors)
    return pin


def pip(arguments):  # type: (list[str]) -> str
    """Run pip with its progress on the screen. Return its errors if it fails, else nothing."""
    command = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--retries", "2"] + arguments
    # A pip.conf that says `user = true` would send the packages outside .venv.
    variables = dict(os.environ, PIP_USER="0")
    done = subprocess.run(
        command, cwd=ROOT, env=variables, stderr=subprocess.PIPE, text=True, errors="replace"
    )
    if done.returncode == 0:
        return ""
    return done.stderr.strip() or "pip ended with status {}.".format(done.returncode)


def explain(errors):  # type: (str) -> None
    if NETWORK_TROUBLE.search(errors):
        cause = re.findall(r"(?:Proxy|SSL)Error.*", errors)
        raise Problem("\n\n".join(cause[-1:] + [network_message("the package index")]))
    if errors:
        raise Problem(
            "{}\n\nThe install failed, for the reason above. The same command will try again."
            .format(errors)
        )  # fmt: skip


def network_message(place):  # type: (str) -> str
    return (
        "pip can't reach {}: the network is down, or a proxy or firewall is in the way.\n"
        "Run the same command when it is back. docs/install.md shows how to set up offline."
    ).format(place)


def succeeds(command):  # type: (list[str]) -> bool
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def announce(text):  # type: (str) -> None
    sys.stdout.write("\n{}\n".format(text))
    sys.stdout.flush()


if __name__ == "__main__":
    # Packages on that path would stand in for the pinned ones.
    os.environ.pop("PYTHONPATH", None)
    try:
        sys.exit(main(sys.argv[1:]))
    except (Problem, OSError) as problem:
        sys.exit("\n{}".format(problem))
    except KeyboardInterrupt:
        sys.stderr.write("\nStopped. The same command will go on from here.\n")
        sys.exit(130)
