"""Tries what the lessons need, and says how it went in one line."""

import platform
import re
import tempfile
from collections.abc import Collection
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import autograd_clinic
from autograd_diagnosis import versions

_MAX_REASON_LENGTH = 120


def summary() -> str:
    """One line that a learner can paste to the instructor. Never raises."""
    # Whoever calls this has a notebook open, and in Colab that takes no JupyterLab.
    return describe(find_problems(optional=["jupyterlab"]))


def find_problems(optional: Collection[str] = ()) -> list[str]:
    if advice := what_to_install(optional):
        return [advice]
    problems = []
    checks = {"backward": _try_backward, "drawing": _try_drawing, "widgets": _try_widgets}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            problems.append(f"{name} failed ({reason[:_MAX_REASON_LENGTH]})")
    return problems


def what_to_install(optional: Collection[str] = ()) -> str:
    """Advice if the course's packages are missing, as after `pip install --no-deps`."""
    # A semicolon starts a condition, such as an extra.
    needed = [line for line in metadata.requires("autograd-clinic") or [] if ";" not in line]
    names = {line: re.split(r"[^\w-]", line)[0] for line in needed}
    missing = [
        f'"{line}"' for line, name in names.items() if not (name in optional or _is_installed(name))
    ]
    if not missing:
        return ""
    return f"The lessons need more packages. Install them with: pip install {' '.join(missing)}"


def _is_installed(distribution: str) -> bool:
    # A package that was built from source may have no metadata.
    return _version(distribution) != "missing" or bool(find_spec(distribution.replace("-", "_")))


def describe(problems: list[str]) -> str:
    verdict = f"NOT READY: {'; '.join(problems)}" if problems else "Ready"
    torch_version = _version("torch")
    untested = "" if versions.is_tested(torch_version) else " (untested)"
    lab = f"JupyterLab {_version('jupyterlab')}, " if _is_installed("jupyterlab") else ""
    return (
        f"{verdict} | autograd-clinic {_version('autograd-clinic')}, "
        f"PyTorch {torch_version}{untested}, Python {platform.python_version()}, "
        f"{lab}{platform.system()} {platform.machine()}"
    )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution) or "unknown"
    except metadata.PackageNotFoundError:
        return "missing"


def _try_backward() -> None:
    import torch

    x = torch.tensor(3.0, requires_grad=True)
    with torch.enable_grad():
        (x * x).backward()
    # Through NumPy, as every plot goes: it fails when PyTorch was built for another NumPy.
    if x.grad is None or x.grad.numpy() != 6:
        raise ArithmeticError(f"the gradient of x * x at 3 came out as {x.grad}")


def _try_drawing() -> None:
    import torch

    import_module("torchviz")
    with torch.enable_grad():
        y = torch.ones(2, requires_grad=True).exp()
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder) / "graph.svg"
        autograd_clinic.draw(y).save(picture)
        if b"<svg" not in picture.read_bytes():
            raise ValueError("the saved picture is not an SVG")


def _try_widgets() -> None:
    # jupyterlab_widgets is the part of ipywidgets that runs in the browser.
    for module in ("ipywidgets", "matplotlib.figure", "jupyterlab_widgets"):
        import_module(module)
