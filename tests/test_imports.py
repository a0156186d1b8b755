"""The modules that each import may load, and the purity of the core."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tinymesh

ROOT = Path(__file__).parent.parent
IMPURE_NAMES = {"exec", "eval", "compile", "gc", "__class__"}


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)


def list_identifiers(path):
    """Yield the variable names, imported modules and assigned attributes of the module at `path`."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=name):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def test_fold_laws_pass_without_tinygrad_and_duckdb():
    process = run_python(
        "import sys, pytest; sys.modules.update(tinygrad=None, duckdb=None); "
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/fold/test_laws.py']))"
    )
    assert process.returncode == 0, process.stdout
    assert " passed" in process.stdout


@pytest.mark.parametrize(
    ("module", "excluded_modules"),
    [
        ("tinymesh.cli", {"numpy", "tinygrad", "duckdb"}),
        ("tinymesh.fold", {"narwhals", "pandas", "polars", "pyarrow", "tinygrad", "duckdb"}),
    ],
)
def test_import_does_not_load_heavy_dependencies(module, excluded_modules):
    assert run_python(f"import sys, {module}; print({excluded_modules} & set(sys.modules))").stdout == "set()\n"


def test_core_uses_no_dynamic_code_class_assignment_or_garbage_collector():
    paths = list((ROOT / "tinymesh/fold").rglob("*.py"))
    assert paths
    assert [(path.name, name) for path in paths for name in list_identifiers(path) if name in IMPURE_NAMES] == []


def test_device_that_tinygrad_exports_after_import_is_ignored():
    process = run_python(
        "import os; os.environ.pop('DEV'); from tinymesh.shell.runtime.device import select_device; "
        "os.environ['DEV'] = 'CL'; print(select_device().name)"
    )
    assert process.stdout == "CPU\n"


def test_every_public_name_has_a_docstring():
    assert [name for name in tinymesh.__all__ if not getattr(tinymesh, name).__doc__] == []
