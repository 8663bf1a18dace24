"""Elapsed time, kernel time and memory, of one op's step or of a model's training."""

import gc
import statistics
import time
from collections import Counter

import torch

from benchmarks import profiler
from benchmarks.profiler import Call
from benchmarks.workload import GRAPH, Result, Step, Workload

# Filling so much flushes the L2 cache.
_FLUSH_BYTES = 256 * 2**20
_TURNS, _CALLS_IN_A_ROW = 60, 30


def host_us(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def start_profiler() -> None:
    """The first profile of a process is slow to start, and every contender should be timed after one."""
    profiler.profiled(lambda: None, profiler.marker(_FLUSH_BYTES), 1)


def kernel_time(call: Call, repeats: int, blocks: int = 1) -> Result:
    """The median call's µs, and those of its longest kernels."""
    calls = sorted(filter(None, profiler.profiled(call, profiler.marker(_FLUSH_BYTES), repeats)), key=Counter.total)
    if not calls:
        raise RuntimeError("the profiler recorded no device activity")
    median = calls[len(calls) // 2]
    longest = [(name[:120], round(spent / blocks, 3)) for name, spent in median.most_common(12)]
    return {"kernel_us": median.total() / blocks, "kernels": longest}


def _elapsed(call: Call, flush: Call, repeats: int) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in events:
        flush()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


def _in_a_row(call: Call) -> float:
    """The µs for each of some calls in a row, up to the end of the last: the host's time or the device's, if longer.

    `_elapsed` misses as much of the host's time as the flush before it takes.
    """

    def batch() -> None:
        for _ in range(_CALLS_IN_A_ROW):
            call()
        torch.cuda.synchronize()

    batch()
    return statistics.median(host_us(batch) for _ in range(_TURNS)) / _CALLS_IN_A_ROW


def _repeats(call: Call, flush: Call, workload: Workload) -> int:
    """Warms the device up, and says how many calls fill the time allowed."""
    allowed_us = 30_000 if workload.brief else 150_000
    repeats = int(min(100, allowed_us / max(1, min(_elapsed(call, flush, 2)))))
    _elapsed(call, flush, repeats // 3)
    return max(9, repeats)


def _in_turns(call: Call, rival: Call, flush: Call, workload: Workload) -> Result:
    _repeats(rival, flush, workload)
    ours, theirs = zip(*([_elapsed(each, flush, 1)[0] for each in (call, rival)] for _ in range(_TURNS)), strict=True)
    return {"elapsed_us": statistics.median(ours), "rival_elapsed_us": statistics.median(theirs)}


def _memory(step: Step) -> Result:
    """Bytes above the inputs and upstream gradients: the most during a step, and those held after forward."""
    # A collection would credit the step with what earlier ones left behind.
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        outputs = step.forward()
        held = torch.cuda.memory_allocated() - before
        del outputs
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
    finally:
        gc.enable()
    return {"peak_bytes": torch.cuda.max_memory_allocated() - before, "held_bytes": held}


def _captured(step: Step) -> Call:
    """Replays the step in a CUDA graph."""
    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    # A kernel that was launched on another stream is missing from the graph, which would look fast.
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)
    graph.replay()
    torch.testing.assert_close(outputs, expected)
    return graph.replay


def time_step(workload: Workload, step: Step, device: torch.device) -> Result:
    """Every timed call starts with the L2 cache flushed. On a CPU, this is only the elapsed time of one call."""
    if device.type == "cpu":
        return {"elapsed_us": host_us(step) / workload.blocks}
    # Autotuners choose in the first call.
    step()
    flush = profiler.marker(_FLUSH_BYTES)
    call = _captured(step) if workload.mode == GRAPH else step
    repeats = _repeats(call, flush, workload)
    if workload.rival:
        elapsed = _in_turns(call, workload.rival(workload, device), flush, workload)
    else:
        elapsed = {"elapsed_us": statistics.median(_elapsed(call, flush, repeats)) / workload.blocks}
    if workload.mode == GRAPH:
        return elapsed
    if workload.details.get("decoding"):
        elapsed["in_a_row_us"] = _in_a_row(call)
    kernels = kernel_time(step, min(5 if workload.brief else 15, repeats // 3), workload.blocks)
    return elapsed | kernels | ({} if workload.brief else _memory(step))


def time_training(step: Call, device: torch.device, warm_ups: int, steps: int) -> Result:
    """The median of whole steps in a row, each of which waits for its own loss. One more comes first, and compiles."""
    step()
    if on_gpu := device.type == "cuda":
        # A graph allocates only in the second step, which captures it.
        torch.cuda.reset_peak_memory_stats()
        for _ in range(warm_ups):
            step()
        torch.cuda.reset_accumulated_memory_stats()
    times = [host_us(step) for _ in range(steps)]
    memory = torch.cuda.memory_stats() if on_gpu else {}
    return {
        "elapsed_us": statistics.median(times),
        "each_step_ms": [round(each / 1000, 2) for each in times],
        "peak_bytes": memory.get("allocated_bytes.all.peak"),
        # Near the device's limit the allocator frees its cache and tries again, which slows a step.
        "allocation_retries": memory.get("num_alloc_retries"),
    }


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the caches."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**22, device=device)
    target = torch.empty_like(source)
    if device.type == "cuda":
        spent = statistics.median(_elapsed(lambda: target.copy_(source), lambda: None, 100))
    else:
        spent = min(host_us(lambda: target.copy_(source)) for _ in range(3))
    return 2 * source.nbytes / spent * 1e6
