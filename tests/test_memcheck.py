"""compute-sanitizer finds no stray access in any kernel at odd sizes."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nnkit.ops._kernel import IMPLEMENTED
from tests.kernel_names import KERNEL_NAMES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs CUDA's tools")]

PROCESSES, ROOT = 6, Path(__file__).parents[1]


def memcheck(*arguments):
    # Within the caching allocator's blocks, an overrun would go unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool=memcheck", "--target-processes=application-only", "--error-exitcode=1"]
    return subprocess.run(
        [*command, sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900
    )


def check_ops(backend, names):
    arguments = ["-m", "tests.memcheck", backend, *names]
    if backend == "tilelang":
        # Fills TileLang's cache, so that its compilers need not run under the sanitizer.
        subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)
    return memcheck(*arguments)


@pytest.mark.tilelang
@pytest.mark.parametrize("backend", KERNEL_NAMES)
def test_every_kernel_is_clean(backend):
    pytest.importorskip(backend)
    names = [op for op, backends in IMPLEMENTED.items() if backend in backends]
    names += ["large_tables"] if backend == "triton" else []
    with ThreadPoolExecutor(PROCESSES) as pool:
        runs = pool.map(lambda at: check_ops(backend, names[at::PROCESSES]), range(PROCESSES))
    launched = set()
    for done in runs:
        assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, (
            done.stdout[:3000] + done.stderr[-2000:]
        )
        launched.update(json.loads(re.search(r"^launched: (.*)", done.stdout, re.MULTILINE)[1]))
    assert launched == KERNEL_NAMES[backend]


def test_an_overrun_is_found():
    code = """
import torch
from nnkit.kernels.triton.mhc.expand import expand_forward
expand_forward(torch.ones(37, 1061, device="cuda"), 3, torch.empty(36, 3, 1061, device="cuda"))
torch.cuda.synchronize()
"""
    assert "Invalid __global__ write" in memcheck("-c", code).stdout
