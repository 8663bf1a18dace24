"""Kernel time, elapsed time and memory of one step. Every timed call starts with the L2 cache flushed."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workload import GRAPH, Step, Workload

Call = Callable[[], object]

_FLUSH_BYTES = 256 * 2**20
_TURNS = 60


class _Effort(NamedTuple):
    timing_us: int
    most_profiled: int
    memory: bool


_FULL, _BRIEF = _Effort(150_000, 15, memory=True), _Effort(30_000, 5, memory=False)


class Activity(NamedTuple):
    start_us: float
    end_us: float
    name: str


def _flusher() -> Call:
    # No contender fills a complex tensor, so the kernel's name marks the borders between calls in a profile.
    buffer = torch.empty(_FLUSH_BYTES // 8, dtype=torch.complex64, device="cuda")
    return lambda: buffer.fill_(1)


def busy_times(activities: Iterable[Activity]) -> list[Counter[str]]:
    """For each call that lies between two flushes, the µs that the device spent in each kernel."""
    calls: list[Any] = []  # Counters of floats, which Counter's annotations do not allow.
    busy_until = float("-inf")
    for start, end, name in sorted(activities):
        if "FillFunctor" in name and "complex" in name:
            calls.append(Counter())
        elif calls:
            # A dependent launch starts before its predecessor ends. The overlap counts once.
            calls[-1][name] += max(0.0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return calls[:-1]


def _profiled(call: Call, flush: Call, repeats: int) -> list[Counter[str]]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            flush()
            call()
        flush()
        torch.cuda.synchronize()
    return busy_times(
        Activity(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    )


def start_profiler() -> None:
    """The first profile of a process is slow to start, and every contender should be timed after one."""
    _profiled(lambda: None, _flusher(), 1)


def _kernel_time(call: Call, flush: Call, repeats: int, blocks: int) -> dict[str, Any]:
    calls = sorted(filter(None, _profiled(call, flush, repeats)), key=Counter.total)
    if not calls:
        return {"error": "the profiler recorded no device activity"}
    median = calls[len(calls) // 2]
    longest = [[name[:120], round(spent / blocks, 2)] for name, spent in median.most_common(12)]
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


def _repeats(call: Call, flush: Call, effort: _Effort) -> int:
    """Warms the device up, and says how many calls fill the time allowed."""
    repeats = int(min(100, effort.timing_us / max(1, min(_elapsed(call, flush, 2)))))
    _elapsed(call, flush, repeats // 3)
    return max(9, repeats)


def _quartiles(times: Iterable[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(times, n=4)
    return {"elapsed_us": median, "elapsed_quartiles_us": [low, high]}


def _elapsed_time(call: Call, flush: Call, repeats: int, blocks: int) -> dict[str, Any]:
    return _quartiles(each / blocks for each in _elapsed(call, flush, repeats))


def _in_turns(call: Call, rival: Call, flush: Call) -> dict[str, Any]:
    _repeats(rival, flush, _FULL)
    ours, theirs = zip(*([_elapsed(each, flush, 1)[0] for each in (call, rival)] for _ in range(_TURNS)), strict=True)
    return _quartiles(ours) | {"rival_elapsed_us": statistics.median(theirs)}


def _memory(step: Step) -> dict[str, int]:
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


def _replay_time(step: Step, flush: Call, effort: _Effort) -> dict[str, Any]:
    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    # A kernel that was launched on another stream is missing from the graph, which would look fast.
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)
    graph.replay()
    torch.testing.assert_close(outputs, expected)
    return _elapsed_time(graph.replay, flush, _repeats(graph.replay, flush, effort), 1)


def _host_time(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def measure(workload: Workload, step: Step, device: torch.device) -> dict[str, Any]:
    """On a CPU, which only shows that everything runs, this is the elapsed time of one call."""
    if device.type == "cpu":
        return {"elapsed_us": _host_time(step) / workload.blocks}
    # Autotuners choose in the first call.
    step()
    flush, effort = _flusher(), _BRIEF if workload.grid else _FULL
    if workload.mode == GRAPH:
        return _replay_time(step, flush, effort)
    repeats = _repeats(step, flush, effort)
    if workload.rival:
        elapsed = _in_turns(step, workload.rival(workload, device), flush)
    else:
        elapsed = _elapsed_time(step, flush, repeats, workload.blocks)
    kernels = _kernel_time(step, flush, min(effort.most_profiled, repeats // 3), workload.blocks)
    return elapsed | kernels | (_memory(step) if effort.memory else {})


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the caches."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**22, device=device)
    target = torch.empty_like(source)
    if device.type == "cuda":
        spent = statistics.median(_elapsed(lambda: target.copy_(source), lambda: None, 100))
    else:
        spent = min(_host_time(lambda: target.copy_(source)) for _ in range(3))
    return 2 * source.nbytes / spent * 1e6
