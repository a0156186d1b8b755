"""Configure tinygrad's C compiler: the system's clang if there is one, else the one in the ziglang wheel.

`import tinymesh` calls `install_compiler_hooks`, so this module loads no large dependency. It changes no
environment variable.
"""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import SimpleNamespace
lazy import shutil
lazy from collections.abc import Callable, Sequence
lazy from pathlib import Path
lazy from typing import Any

lazy from tinymesh.fold.common.errors import DeviceError


@functools.cache
def find_clang_command() -> tuple[str, ...]:
    """Return the command that accepts clang's flags. `CC` is used only if it names a clang."""
    configured_compiler = os.environ.get("CC", "")
    if "clang" in Path(configured_compiler).name and (executable := shutil.which(configured_compiler)):
        return (executable,)
    if executable := shutil.which("clang"):
        return (executable,)
    package_spec = importlib.util.find_spec("ziglang")
    if package_spec is None or package_spec.origin is None:
        raise DeviceError("no compiler was found: install clang, or run `pip install ziglang`")
    return str(Path(package_spec.origin).with_name("zig")), "clang"


def patch_compiler_module(compiler_module: Any) -> None:
    """Replace the compiler command. tinygrad runs `CC` as one executable, but `zig clang` is two arguments."""
    check_output = compiler_module.subprocess.check_output
    compiler_module.subprocess = SimpleNamespace(
        check_output=lambda command, **options: check_output([*find_clang_command(), *command[1:]], **options)
    )


def initialize_compile_worker() -> None:
    """Initialize a tinygrad compile process. Unpickling this function imports tinymesh, which installs the hooks."""
    importlib.import_module("tinygrad.engine.worker").original_initializer()


def patch_worker_module(worker_module: Any) -> None:
    """Make tinygrad's compile processes use the same clang as this process."""
    worker_module.original_initializer = worker_module._init_worker
    worker_module._init_worker = initialize_compile_worker


MODULE_PATCHES: dict[str, Callable[[Any], None]] = {
    "tinygrad.runtime.support.compiler_cpu": patch_compiler_module,
    "tinygrad.engine.worker": patch_worker_module,
}


class PatchingFinder:
    """A meta path finder that applies `MODULE_PATCHES` to modules as they are imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Return a spec whose loader patches the module `name`, or None if it has no patch."""
        spec: Any = PathFinder.find_spec(name, path) if name in MODULE_PATCHES else None
        if spec is not None:
            execute_module = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute_module(module), MODULE_PATCHES[name](module))
        return spec  # type: ignore[no-any-return]


@functools.cache
def install_compiler_hooks() -> None:
    """Make tinygrad compile with `find_clang_command()`, for the caller's tensors too."""
    for name in MODULE_PATCHES.keys() & sys.modules.keys():
        MODULE_PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, PatchingFinder())
