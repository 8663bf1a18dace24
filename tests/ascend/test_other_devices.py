"""Nothing assumes CUDA: the library on a stand-in for an NPU, which needs a process of its own."""

import importlib.util
import json

import pytest

from tests.every_module.test_contract import MODULES
from tests.test_backend import run_python

UNSET = {"CUDA_VISIBLE_DEVICES": "", "NNKIT_BACKEND": "", "NNKIT_NPU_KERNELS": "", "OMP_NUM_THREADS": "1"}


def output_of(code, **variables):
    result = run_python(code, **UNSET | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def report():
    return json.loads(output_of("import runpy; runpy.run_module('tests.ascend.npu_scenarios', run_name='__main__')"))


def test_modules_and_the_optimizer_run_as_on_a_cpu(report):
    assert set(report["errors"]) > set(MODULES)
    assert not "\n".join(f"{name}: {error}" for name, error in report["errors"].items() if error)


def test_auto_is_eager_with_one_warning_that_says_how_to_opt_in(report):
    (warning,) = report["warnings"]
    assert "eager" in warning and "NNKIT_NPU_KERNELS=1" in warning


def test_the_commands_find_the_npu(report):
    status, text = report["choices"]
    assert status == 0 and "npu:0, Stand-in, 56 vector cores, 64.0 GiB" in text and "NNKIT_NPU_KERNELS=1" in text
    # Without an opt-in, it is still TileLang that is checked.
    status, text = report["default check"]
    assert status == 2 and "nothing to check: tilelang" in text


def test_every_case_runs_on_a_device_without_float64(report):
    status, text = report["check"]
    assert status == 0, text


@pytest.mark.skipif(importlib.util.find_spec("tilelang") is None, reason="needs TileLang")
def test_opting_in_chooses_tilelang_on_a_950_with_its_compiler(tmp_path):
    code = """
import os, shutil, sys, types, torch, nnkit
names = ["Ascend950PR_9589", "Ascend950PR_9589", "Ascend910B4"]
torch.utils.rename_privateuse1_backend("npu")
torch.npu = types.SimpleNamespace(get_device_properties=lambda index: types.SimpleNamespace(name=names[index]))
torch.npu.is_available = lambda: False
print(nnkit.backend_for("cpu"), "tilelang" in sys.modules, nnkit.backend_for("npu:0"))
os.mkdir(os.environ["BISHENG_HOME"] + "/bin")
shutil.copy(sys.executable, os.environ["BISHENG_HOME"] + "/bin/bisheng")
print(nnkit.backend_for("npu:1"), nnkit.backend_for("npu:2"), "torch_npu" in sys.modules)
"""
    result = run_python(code, **UNSET | {"NNKIT_NPU_KERNELS": "1", "BISHENG_HOME": str(tmp_path)})
    assert result.stdout.split() == ["eager", "False", "eager", "tilelang", "eager", "False"], result.stderr
    assert "needs CANN's bisheng, and finds none" in result.stderr and "Ascend 950, got Ascend910B4" in result.stderr
