"""Compiler discovery."""

from types import SimpleNamespace

import pytest
import tinygrad

from tests.shell.subprocess_runner import run_python
from tinymesh.fold import DeviceError
from tinymesh.shell.runtime.device import open_device


@pytest.mark.parametrize("imports", ["tinymesh, tinygrad", "tinygrad, tinymesh"])
def test_user_tensors_compile_without_system_clang_or_environment_changes(imports):
    program = f"""
import os
import {imports}
x = tinygrad.Tensor([1.0, 2.0])
print((x.sum() * x).contiguous().max().item(), tinygrad.helpers.PARALLEL.value, os.environ["CC"], os.environ["PATH"])"""
    assert run_python(program, PATH="/nonexistent", CC="gcc", PARALLEL=2, CACHELEVEL=0) == "6.0 2 gcc /nonexistent\n"


def test_missing_gpu_compiler_error_names_the_package_to_install(monkeypatch):
    monkeypatch.setattr(tinygrad, "Device", {"CUDA": SimpleNamespace(device="CUDA", renderer=object())})
    with pytest.raises(DeviceError, match="install NVIDIA's NVRTC"):
        open_device.__wrapped__("CUDA")
