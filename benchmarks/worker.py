"""One contender's process. It reads lines of JSON, [action, workload key], and answers each with lines of JSON."""

import argparse
import gc
import json
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace

import torch

import nnkit
from benchmarks import measure, suites
from benchmarks.contenders import CONTENDERS
from benchmarks.workload import Result, Workload


def perform(action: str, name: str, workload: Workload, device: torch.device) -> Iterator[Result]:
    contender, build = CONTENDERS[name], workload.contenders[name]
    torch.manual_seed(0)
    nnkit.set_backend(contender.backend)
    try:
        if action == "compile":
            assert build and contender.compiling
            with contender.compiling():
                build(replace(workload, tokens=workload.compile_tokens or workload.tokens), device)()
        elif workload.measure:
            yield from workload.measure(workload, device, name)
        else:
            assert build
            step = build(workload, device)
            yield measure.time_step(workload, step, device) | step.facts
    except Exception as error:
        summary, trace = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0], traceback.format_exc()
        yield {"error": summary[:300], "traceback": trace[-3000:], "out_of_memory": "out of memory" in str(error)}


def _release_memory() -> bool:
    """Hands the device to the next process. False if a fault has ended the CUDA context."""
    try:
        torch.cuda.synchronize()
        # Collecting is slow once the compiler is loaded, and cuBLAS keeps some MiB in any case.
        if torch.cuda.memory_allocated() > 2**27:
            gc.collect()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def serve(contender: str, options: argparse.Namespace) -> None:
    # Libraries print, so the replies get the real output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    workloads, device = suites.workloads(options), torch.device(options.device)
    # A profiler may slow later launches, so the workloads that time the host start it only afterwards.
    if device.type == "cuda" and not any(workload.measure for workload in workloads.values()):
        measure.start_profiler()
    for line in sys.stdin:
        action, key = json.loads(line)
        for part in perform(action, contender, workloads[key], device) if key else ():
            print(json.dumps(part), file=replies, flush=True)
        # Until it has a job, a process that waits takes none of the device's memory.
        usable = not torch.cuda.is_initialized() or _release_memory()
        print(json.dumps({"usable": usable}), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], argparse.Namespace(**json.loads(sys.argv[2])))
