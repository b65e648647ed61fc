"""Which files are the user's own, and their text as it was when they ran."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

# Whose a file is. AUTOGRAD files call the user's code back, and a RUNNER starts it.
LIBRARY, USER, INSTALLED, AUTOGRAD, RUNNER = range(5)
FUNCTION_FILE = torch.autograd.function.__file__
CHECKPOINT_FILE = torch.utils.checkpoint.__file__

_DIAGNOSIS = os.path.dirname(os.path.dirname(__file__))
# By its path, since the diagnosis never imports the course. One distribution installs both.
_COURSE = os.path.join(os.path.dirname(_DIAGNOSIS), "autograd_clinic")
_RUNNERS = os.path.join(_DIAGNOSIS, "launch", "")
_SHELL = os.path.join("core", "interactiveshell.py")
_TORCH_AND_OURS = tuple(
    os.path.join(path, "") for path in (_DIAGNOSIS, _COURSE, os.path.dirname(torch.__file__))
)
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_COMMANDS = os.path.join(sysconfig.get_path("scripts"), "")
_GENERATED = ("torchinductor_", "<frozen", "<eval_with_key")


@dataclass(frozen=True, eq=False)
class SourceFile:
    """`name` is the path, or what the runner calls a notebook's cell."""

    name: str
    lines: tuple[str, ...]


class Call(NamedTuple):
    """A line of a function."""

    file: SourceFile
    line: int
    function: str

    @property
    def text(self) -> str:
        return "".join(self.file.lines[self.line - 1 : self.line]).strip()


class PackageCall(Call):
    """A line of the user's that reaches PyTorch through this line of an installed package."""

    inside: Call | None = None


class UserCode(dict[str, int]):
    """Maps a file's path to its owner. A dict, because each call asks about each frame."""

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._chosen: set[str] = set()
        # Keyed by the module's spec too, which a reload replaces. The value keeps the spec alive.
        self._sources: dict[tuple[str, int], tuple[SourceFile, object]] = {}
        self._modules_read: set[str] = set()

    def include(self, files: Iterable[str], packages: Iterable[str]) -> None:
        """Counts these as the user's own, wherever they are installed."""
        self._chosen.update(files)
        self._packages.update(name.replace(".", os.sep) for name in packages)
        self.clear()
        for file in files:
            self._source(file, None)
        self.read_new_modules()

    def __missing__(self, file: str) -> int:
        installed = file.rpartition(f"-packages{os.sep}")[2]
        if file in self._chosen:
            owner = USER
        elif file in (FUNCTION_FILE, CHECKPOINT_FILE):
            owner = AUTOGRAD
        elif file.startswith(_RUNNERS) or file.endswith(_SHELL):
            owner = RUNNER
        elif file.startswith(_TORCH_AND_OURS) or any(mark in file for mark in _GENERATED):
            owner = LIBRARY
        elif "site-packages" in file or "dist-packages" in file:
            prefixes = tuple(name + end for name in self._packages for end in (os.sep, ".py"))
            owner = USER if installed.startswith(prefixes) else INSTALLED
        else:
            owner = LIBRARY if file.startswith((_STANDARD, _COMMANDS)) else USER
        self[file] = owner
        return owner

    def read_new_modules(self) -> None:
        """Reads the user's modules soon after their import, since they may be edited later."""
        if len(sys.modules) == len(self._modules_read):
            return
        names, self._modules_read = sys.modules.keys() - self._modules_read, set(sys.modules)
        tops = {name: name.partition(".")[0] for name in names if type(name) is str}
        # Most are parts of PyTorch and NumPy, which their top-level module rules out at once.
        others = {top for top in set(tops.values()) if self._is_library(sys.modules.get(top))}
        for name, top in tops.items():
            if top not in others and self.has_module(module := sys.modules.get(name)):
                self._source(vars(module)["__file__"], vars(module).get("__spec__"))

    def _is_library(self, module: object) -> bool:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        return type(file) is str and not self._packages and self[file] != USER

    def has_module(self, module: object) -> bool:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        return type(file) is str and file.endswith(".py") and self[file] == USER

    def call_of(self, frame: FrameType, line: int | None = None) -> Call:
        return self.call_in(frame.f_code, frame.f_globals, line or frame.f_lineno or 0)

    def call_in(self, code: CodeType, module: dict[str, Any], line: int) -> Call:
        return Call(self._source(code.co_filename, module.get("__spec__")), line, code.co_name)

    def frames_from(self, frame: FrameType | None) -> Iterator[FrameType]:
        """The frame and its callers, up to whatever runs the script or the cell."""
        while frame is not None and self[frame.f_code.co_filename] != RUNNER:
            yield frame
            frame = frame.f_back

    def own(self, frames: Iterable[FrameType]) -> list[FrameType]:
        return [frame for frame in frames if self[frame.f_code.co_filename] == USER]

    def _source(self, path: str, spec: object) -> SourceFile:
        if (path, id(spec)) not in self._sources:
            linecache.checkcache(path)
            self._sources[path, id(spec)] = SourceFile(path, tuple(linecache.getlines(path))), spec
        return self._sources[path, id(spec)][0]
