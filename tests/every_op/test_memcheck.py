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

from nnkit.backend import IMPLEMENTED
from tests.kernel_names import KERNEL_NAMES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs CUDA's tools")]

PROCESSES, ROOT = 6, Path(__file__).parents[2]
OVERRUNS = {
    "triton": """
from nnkit.kernels.triton.mhc.expand import expand_forward
expand_forward(x, 3, out[1:].clone())
""",
    "tilelang": """
from nnkit.kernels.tilelang.mhc.expand import _expand_forward, over_streams, reads, run, writes
tokens, split, _ = over_streams(out)
run(_expand_forward, tokens, split, **reads(x=x), **writes(out=out), streams=4, width=1061)
""",
}


def memcheck(backend, *arguments):
    if backend == "tilelang":
        # Fills TileLang's cache, so that its compilers need not run under the sanitizer.
        subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)
    # Within the caching allocator's blocks, an overrun would go unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool=memcheck", "--target-processes=application-only", "--error-exitcode=1"]
    return subprocess.run(
        [*command, sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900
    )


@pytest.mark.tilelang
@pytest.mark.parametrize("backend", KERNEL_NAMES)
def test_every_kernel_is_clean(backend):
    pytest.importorskip(backend)
    names = [op for op, backends in IMPLEMENTED.items() if backend in backends] + ["large_tables"]
    with ThreadPoolExecutor(PROCESSES) as pool:
        shares = [names[at::PROCESSES] for at in range(PROCESSES)]
        runs = pool.map(lambda share: memcheck(backend, "-m", "tests.memcheck", backend, *share), shares)
    launched = set()
    for done in runs:
        assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, (
            done.stdout[:3000] + done.stderr[-2000:]
        )
        launched.update(json.loads(re.search(r"^launched: (.*)", done.stdout, re.MULTILINE)[1]))
    assert launched == KERNEL_NAMES[backend]


@pytest.mark.tilelang
@pytest.mark.parametrize("backend", KERNEL_NAMES)
def test_an_overrun_is_found(backend):
    pytest.importorskip(backend)
    code = f"""
import torch
x, out = torch.ones(37, 1061, device="cuda"), torch.empty(37, 3, 1061, device="cuda")
{OVERRUNS[backend]}
torch.cuda.synchronize()
"""
    assert "Invalid __global__ write" in memcheck(backend, "-c", code).stdout
