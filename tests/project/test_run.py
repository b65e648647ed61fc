"""run.py. The slow tests use a real venv and pip, with stand-ins for the packages to install."""

import ast
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest

import run

NOT_FOUND = "ERROR: No matching distribution found for torch"


def test_an_old_python_can_parse_it_and_is_told_so(monkeypatch):
    tree = ast.parse(Path(run.__file__).read_text(encoding="utf-8"))
    too_new = (ast.JoinedStr, ast.AnnAssign, ast.NamedExpr)
    for node in ast.walk(tree):
        assert not isinstance(node, too_new), node.lineno
        assert not getattr(node, "annotation", None) and not getattr(node, "returns", None)
    monkeypatch.setattr(run, "OLDEST_PYTHON", (9, 0))
    with pytest.raises(run.Problem, match="is too old: the course needs one from 9.0 to"):
        run.main([])


def pretend(monkeypatch, system, processor, python=(3, 12), bits=64, release="", root="C:/a"):
    """`release` is that of macOS or glibc, or on Windows what Python was built for."""
    patch = monkeypatch.setattr
    patch(run, "sys", Mock(platform=system, version_info=(*python, 9), maxsize=2 ** (bits - 1) - 1))
    patch(run, "sysconfig", Mock(get_platform=lambda: release))
    patch(run, "ROOT", root)
    library = ("glibc", release) if system == "linux" and release else ("", "")
    described = {"machine": lambda: processor, "python_version": lambda: "{}.{}.9".format(*python)}
    patch(run, "platform", Mock(**described, mac_ver=lambda: (release,), libc_ver=lambda: library))


@pytest.mark.parametrize(
    ("system", "processor", "details"),
    [
        ("linux", "x86_64", {"python": (3, 14), "release": "2.28", "root": "/" + "a" * 99}),
        ("linux", "aarch64", {"python": (3, 10)}),
        ("darwin", "arm64", {"release": "14"}),
        ("darwin", "arm64", {"release": "26.0.1"}),
        ("win32", "AMD64", {"root": "C" * 67}),
        ("win32", "ARM64", {"release": "win-amd64"}),
    ],
)
def test_machines_with_a_pytorch_build_pass(system, processor, details, monkeypatch):
    pretend(monkeypatch, system, processor, **details)
    assert run.check_machine() is None


@pytest.mark.parametrize(
    ("system", "processor", "details", "reason"),
    [
        ("linux", "x86_64", {"python": (3, 15)}, r"3.15.9 is too new.*\n.*3\.14 run.py"),
        ("linux", "x86_64", {"release": "2.17"}, "glibc 2.17.\nUse conda-forge"),
        ("linux", "ppc64le", {}, "for linux ppc64le"),
        ("darwin", "x86_64", {"release": "15.1"}, "Intel Macs.\n.*Use conda-forge or Binder"),
        ("darwin", "arm64", {"release": "13.7.4"}, "macOS 13.7.4.\nUpdate to macOS 14"),
        ("win32", "ARM64", {"release": "win-arm64"}, "Windows on ARM.\n.*x64"),
        ("win32", "AMD64", {"bits": 32}, "32-bit"),
        ("freebsd14", "amd64", {}, "for freebsd14"),
    ],
)
@pytest.mark.parametrize("command", [[], ["download"]])
def test_the_others_are_refused_before_anything_is_made(
    system, processor, details, reason, command, monkeypatch, tmp_path
):
    pretend(monkeypatch, system, processor, **details)
    monkeypatch.setattr(run, "PYTHON", str(tmp_path / "none"))
    monkeypatch.setattr(run, "make_environment", lambda: pytest.fail("the set-up began"))
    with pytest.raises(run.Problem, match=reason):
        run.main(command)


@pytest.mark.parametrize("setting", [(0, 4), FileNotFoundError()])
def test_a_deep_folder_on_windows_needs_long_paths(setting, monkeypatch):
    pretend(monkeypatch, "win32", "AMD64", root="C" * 68)
    registry = MagicMock(QueryValueEx=Mock(side_effect=[setting, (1, 4)]))
    registry.OpenKey().__exit__.return_value = False
    monkeypatch.setitem(sys.modules, "winreg", registry)
    with pytest.raises(run.Problem, match="has 68 characters.*\nMove the folder"):
        run.check_machine()
    assert run.check_machine() is None


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
def test_only_linux_needs_the_cpu_index(system, monkeypatch):
    calls = []

    def pypi_has_no_cpu_build(arguments):
        calls.append(arguments)
        return NOT_FOUND if arguments[-1].endswith("+cpu") else ""

    monkeypatch.setattr(run, "pip", pypi_has_no_cpu_build)
    monkeypatch.setattr(sys, "platform", system)
    run.get_torch(["install"])
    linux = [f"{run.TORCH}+cpu", run.CPU_INDEX]
    assert [call[-1] for call in calls] == (linux if system == "linux" else [run.TORCH])


@pytest.mark.parametrize(
    ("errors", "message"),
    [(NOT_FOUND, "no build of torch"), ("No space left on device", "No space left on device")],
)
def test_a_failed_install_says_why(errors, message, monkeypatch):
    monkeypatch.setattr(run, "pip", lambda arguments: errors)
    with pytest.raises(run.Problem, match=message):
        run.get_torch(["install"])


def test_commands_and_their_arguments_are_passed_on(monkeypatch):
    monkeypatch.setattr(run, "set_up", lambda for_developers: None)
    monkeypatch.setattr(run, "hand_over", lambda command, **variables: command)
    assert run.main(["test", "-k", "a or b"])[-2:] == ["-k", "a or b"]
    assert run.main(["test"])[:2] == ["pytest", "--nbval"]
    lessons = os.path.join(run.ROOT, "my-lessons")
    assert run.main(["--port", "9"]) == ["autograd_clinic", "start", lessons, "--port", "9"]
    assert run.main(["tets"]) == 2


def test_download_brings_the_photographs_and_the_course_then_finds_them(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "download", lambda: None)
    monkeypatch.setattr(run, "set_up", lambda for_developers: None)
    monkeypatch.setattr(run, "hand_over", lambda command: command)
    monkeypatch.setattr(run, "PHOTOGRAPHS", str(tmp_path))
    monkeypatch.delenv("AUTOGRAD_CLINIC_BCCD")
    assert run.main(["download"]) == ["autograd_clinic", "download", str(tmp_path)]
    run.main([])
    assert "AUTOGRAD_CLINIC_BCCD" not in os.environ
    (tmp_path / "BCCD").mkdir()
    run.main([])
    assert os.environ["AUTOGRAD_CLINIC_BCCD"] == str(tmp_path)


def write_wheel(folder, name, version, code="", needs=""):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += f"Requires-Dist: {needs}\n" if needs else ""
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_set_up_survives_no_network_an_interruption_and_another_python(tmp_path):
    root, index = tmp_path / "mon cours [été]", tmp_path / "index"
    course = "import sys, torch, pinned; print('started', sys.argv[1], pinned.VERSION)"
    write_wheel(root, "autograd_clinic", "0", course, needs="pinned")
    write_wheel(index, "torch", run.TORCH.split("==")[1] + "+cpu")
    write_wheel(index, "pinned", "1", "VERSION = 1")
    write_wheel(index, "pinned", "2", "VERSION = 2")
    (tmp_path / "pinned.py").write_text("VERSION = 'from PYTHONPATH'")
    shutil.copy(run.__file__, root)
    (root / run.CONSTRAINTS).write_text("pinned==1\n")
    (root / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    )
    (root / "backend.py").write_text(
        "import glob, shutil\n"
        "def build_editable(folder, *rest):\n"
        "    shutil.copy(wheel := glob.glob('*.whl')[0], folder)\n"
        "    return wheel\n"
    )

    def start(**variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        # A port of ours that nothing listens on: pip is refused at once.
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
            clean.update(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=url, no_proxy="127.0.0.1")
            clean.update(variables, AUTOGRAD_CLINIC_TORCH_INDEX=url, PYTHONPATH=str(tmp_path))
            command = [sys.executable, root / "run.py"]
            return subprocess.run(command, env=clean, capture_output=True, text=True)

    down = start()
    assert down.returncode == 1
    assert "the network is down" in down.stderr and "Traceback" not in down.stderr

    online = {"PIP_FIND_LINKS": index.as_uri(), "PIP_NO_INDEX": "1"}
    assert "started start" in start(**online).stdout
    assert start().stdout == "started start 1\n"

    (root / run.CONSTRAINTS).write_text("pinned==2\n")
    assert "started start 2" in start(**online).stdout

    # What pip leaves when it is killed: a package's metadata, and not all of its files.
    venv = root / ".venv"
    for lost in ("set-up-finished", "torch.py", "torch-*/INSTALLER", "torch-*/RECORD"):
        next(venv.rglob(lost)).unlink()
    assert "started start" in start(**online).stdout

    # A set-up that another Python began, and could not finish.
    (venv / "set-up-finished").unlink()
    other = "import sys; sys.version = sys.version.replace('3.', '4.', 1)"
    (next(venv.rglob("site-packages")) / "other.pth").write_text(other)
    assert "started start" in start(**online).stdout
    assert not list(venv.rglob("other.pth"))

    # The environment's Python is gone, and the packages come from wheels/.
    (venv / Path(run.PYTHON).relative_to(run.VENV)).unlink()
    shutil.copytree(index, root / Path(run.WHEELS).relative_to(run.ROOT))
    assert "started start" in start().stdout
