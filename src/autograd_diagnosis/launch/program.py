"""Runs a script or a module in this process, as `python` would."""

import builtins
import os
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from autograd_diagnosis.launch.options import Refusal
from autograd_diagnosis.launch.shadowing import put_first_on_path

# `-m` with one of these starts the user's code, and is not part of it.
_LAUNCHERS = {
    *sys.stdlib_module_names,
    *("torch", "accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("pytest", "coverage", "debugpy", "IPython", "ipykernel", "joblib", "autograd_clinic"),
}


class Program:
    """`files` and `packages` count as the user's own code, wherever they are installed."""

    files: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.main = ModuleType("__main__")
        vars(self.main).update(__builtins__=builtins, __annotations__={})
        # Explains an error that the program is allowed to have. Returns the text to show, if any.
        self.explain: Callable[[Exception], str | None] = lambda error: None

    def run(self) -> None:
        raise NotImplementedError

    def show_error(self, error: BaseException) -> None:
        sys.excepthook(type(error), error, error.__traceback__)

    def show_ending(self, error: BaseException | None) -> int:
        """Prints what Python prints when a program ends this way, and returns its status."""
        if error is None:
            return 0
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                return error.code or 0
            print(error.code, file=sys.stderr)
            return 1
        entry = error.__traceback__
        while entry and entry.tb_frame.f_globals.get("__package__") == __package__:
            entry = entry.tb_next
        self.show_error(error.with_traceback(entry))
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1

    def _become_main(self, argv: list[str], folder: str) -> None:
        # Like Python, we leave these in place for the program's threads and exit handlers.
        sys.modules["__main__"] = self.main
        sys.argv = argv
        put_first_on_path(folder)


class Script(Program):
    def __init__(self, command: list[str]) -> None:
        super().__init__(command)
        self._code = read(command[0])
        self.files = (os.path.abspath(command[0]),)

    def run(self) -> None:
        (file,) = self.files
        loader = SourceFileLoader("__main__", file)
        vars(self.main).update(__file__=file, __cached__=None, __loader__=loader)
        self._become_main(list(self.command), os.path.dirname(os.path.realpath(file)))
        exec(compile(self._code, file, "exec", dont_inherit=True), vars(self.main))


class Module(Program):
    def __init__(self, command: list[str]) -> None:
        super().__init__(command)
        self.packages = own_packages(command[0])

    def run(self) -> None:
        self._become_main(["-m", *self.command[1:]], os.getcwd())
        try:
            # What `python -m` calls. `run_module` would take `__main__` away again at the end.
            runpy._run_module_as_main(self.command[0])  # type: ignore[attr-defined]
        except SystemExit as stop:
            if type(stop.__context__).__module__ == runpy.__name__:
                raise Refusal(f"can't run -m {self.command[0]}: {stop.__context__}") from None
            raise


def own_packages(module: str) -> tuple[str, ...]:
    """The package that counts as the user's own when Python runs `-m module`."""
    package = module.partition(".")[0]
    return (package,) if package.isidentifier() and package not in _LAUNCHERS else ()


def read(file: str) -> bytes:
    if os.path.isdir(file):
        raise Refusal(f"{file} is a folder, not a script")
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise Refusal(f"can't open {file}: {error.strerror}") from None
