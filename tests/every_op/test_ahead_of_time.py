"""Every kernel compiles for NVIDIA and AMD GPUs, within their limits, and once for all token counts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.ahead_of_time import TARGETS
from tests.harness import IS_THOROUGH
from tests.kernel_names import KERNEL_NAMES

ROOT = Path(__file__).parents[2]
# Each target takes minutes. sm_80's tiles are also those of gfx942 and sm_120, and sm_90's are sm_100's.
FLAGS = {"sm_80": [], "sm_90": ["--quick"], "sm_100": ["--tuned"], "gfx942": ["--tuned"]}


@pytest.mark.parametrize("target", TARGETS if IS_THOROUGH else FLAGS)
def test_kernels_compile(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    flags = [] if IS_THOROUGH else FLAGS[target]
    command = [sys.executable, "-m", "tests.ahead_of_time", target, *flags]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "FP_FUSION" not in done.stderr, "a launch leaves enable_fp_fusion unset"

    report = json.loads(done.stdout)
    if "--tuned" not in flags:
        expected = {name for name in KERNEL_NAMES["triton"] if target == "sm_90" or not name.endswith("_on_hopper")}
        assert {kernel["kernel"] for entry in report for kernel in entry["kernels"]} == expected
    for entry in report:
        assert entry["again"] == 0, f"a new token count compiled {entry['op']} again"
        for kernel in entry["kernels"]:
            assert kernel["shared"] <= TARGETS[target][2], (entry["op"], entry["variant"], kernel)
            # Blackwell has 512 columns of it.
            assert kernel["tensor_memory"] <= 512, (entry["op"], entry["variant"], kernel)
            if target == "sm_90" and entry["variant"] == "tuned":
                assert kernel["spilled"] <= 64, (entry["op"], kernel)
