"""A new process's wait for its first result, with empty compiler caches and then with those that it has filled.

    python -m benchmarks.suites.start NAME PRESET DEVICE

is that process. It prints the µs of the first call, which include Triton's import but not torch's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch
from tiny.settings import from_preset
from train_tiny import Trainer

import nnkit
from benchmarks import measure
from benchmarks.profiler import Call
from benchmarks.suites import training
from benchmarks.suites.host import VOCABULARY
from benchmarks.workload import FORWARD, STEP, Result, Workload
from nnkit.data import Corpus, Tokenizer, python_sources

add_arguments = training.add_preset


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    preset = {"preset": training.preset_of(options)}
    settings, ours = from_preset(preset["preset"]), {"nnkit": None}
    tokens, dtype = settings.batch_size * settings.seq_len, getattr(torch, settings.dtype)
    yield Workload("start", "first_step", STEP, tokens, preset, ours, dtype, measure=_measure, details=preset)
    sizes = {"vocabulary": VOCABULARY}
    yield Workload("start", "first_token", FORWARD, 1, sizes, ours, torch.float32, measure=_measure, details=preset)


def _measure(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    command = [sys.executable, "-m", __name__, workload.name, workload.details["preset"], device.type]
    with tempfile.TemporaryDirectory() as cache:
        caches = {"TRITON_CACHE_DIR": f"{cache}/triton", "CUDA_CACHE_PATH": f"{cache}/cuda"}
        for field in ("cold_us", "warm_us"):
            yield {field: float(subprocess.check_output(command, env=os.environ | caches).splitlines()[-1])}


def first_call(name: str, preset: str, device: torch.device) -> Call:
    """It waits for its result."""
    if name == "first_token":
        sampler, logits = nnkit.TopKSampler(50, top_p=0.9), torch.randn(1, VOCABULARY, device=device)
        return lambda: sampler(logits).item()
    settings = from_preset(preset)
    return Trainer(settings, Corpus(python_sources(), Tokenizer.load(None), settings.seq_len), device).step


def main(name: str, preset: str, device: str) -> None:
    with training.fast_backend(torch.device(device)):
        call = first_call(name, preset, torch.device(device))
        torch.get_device_module(device).synchronize()
        print(measure.host_us(call))


if __name__ == "__main__":
    main(*sys.argv[1:])
