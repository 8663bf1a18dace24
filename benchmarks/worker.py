"""One contender's process. It answers each line of JSON on its input, [action, workload key], with one line."""

import gc
import json
import os
import sys
import traceback
from dataclasses import replace
from typing import Any

import torch

from benchmarks import measure, suites
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workload import STEP, Workload


def _perform(action: str, contender: Contender, workload: Workload, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        if action == "measure":
            step = contender.step(workload, device)
            return measure.measure(workload, step, device) | step.facts
        assert contender.compiling is not None
        if workload.mode == STEP:
            # Its own warm-up compiles what it needs, and is too long to run twice.
            return {}
        if workload.grid:
            workload = replace(workload, tokens=workload.grid.compile_tokens)
        with contender.compiling():
            contender.step(workload, device)()
        return {}
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        failure = {"error": summary[:300], "traceback": traceback.format_exc()[-3000:]}
        return failure | {"out_of_memory": "out of memory" in str(error)}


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


def serve(contender: str, device: str, suite: str, tokens: int | None, width: int | None) -> None:
    # Libraries print, so the replies get the real output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    workloads = suites.workloads(suite, tokens, width)
    if device == "cuda":
        measure.start_profiler()
    for line in sys.stdin:
        action, key = json.loads(line)
        reply = {} if key is None else _perform(action, CONTENDERS[contender], workloads[key], torch.device(device))
        usable = device != "cuda" or _release_memory()
        print(json.dumps(reply | {"usable": usable}), file=replies, flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
