"""Trainer, accelerate and patched models on two CPU ranks, with DDP and FSDP2."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_two_ranks_train_and_resume_as_one_process(tmp_path):
    for name in ("accelerate", "transformers"):
        pytest.importorskip(name)
    own = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "NNKIT_BACKEND": "eager", "HF_HUB_OFFLINE": "1"}
    command, root = [sys.executable, "-m", "tests.integrations.ranks", str(tmp_path)], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=os.environ | own, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-6000:]
