"""Runs jobs in two phases: all processes compile at once, and then each job has the device to itself.

A job is measured by the process that compiled it, so the second phase neither starts nor compiles anything.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.process import Process
from benchmarks.workload import Workload

_CONTEXT_BYTES = 800 * 2**20
# The part of the time limit that compiling may take.
_COMPILE_SHARE = 0.6


@dataclass(frozen=True)
class Job:
    workload: Workload
    contender: str


class _Memory:
    """Admits jobs while their footprints fit."""

    def __init__(self, capacity: float) -> None:
        self._capacity, self._taken, self._changed = capacity, 0, threading.Condition()

    @contextlib.contextmanager
    def reserved(self, footprint: int) -> Iterator[None]:
        # The largest footprints are floors of many passes, far above what such a job holds.
        share = int(min(footprint, self._capacity / 2))
        with self._changed:
            self._changed.wait_for(lambda: self._taken + share <= self._capacity)
            self._taken += share
        try:
            yield
        finally:
            with self._changed:
                self._taken -= share
                self._changed.notify_all()


def assign(jobs: list[Job], cores: int) -> list[tuple[str, int]]:
    """Each job's process, as its contender and a number."""
    groups: dict[str, dict[object, int]] = {}
    places = []
    for job in jobs:
        contender, seen = CONTENDERS[job.contender], groups.setdefault(job.contender, {})
        group = seen.setdefault(contender.kernels_of(job.workload), len(seen))
        processes = contender.grid_processes if job.workload.grid else contender.processes
        places.append((job.contender, group % min(processes, max(1, cores // 2))))
    return places


class Schedule:
    def __init__(self, jobs: list[Job], time_limit: float, job_limit: float, **worker_settings: Any) -> None:
        places = assign(jobs, os.cpu_count() or 1)
        self._processes = {place: Process.worker(contender=place[0], **worker_settings) for place in places}
        self._jobs = [(job, self._processes[place]) for job, place in zip(jobs, places, strict=True)]
        self._job_limit, now = job_limit, time.monotonic()
        self._compile_deadline, self._deadline = now + _COMPILE_SHARE * time_limit, now + time_limit
        self._compiled: dict[int, dict[str, Any]] = {}

    def _ask(self, process: Process, action: str, key: str | None, deadline: float) -> dict[str, Any]:
        start = time.monotonic()
        reply = process.ask(action, key, min(self._job_limit, deadline - start))
        return reply | {f"{action}_s": round(time.monotonic() - start, 1)}

    def compile(self, free_bytes: float, progress: Callable[[Job, dict[str, Any]], None]) -> None:
        memory = _Memory(max(2**30, 0.85 * free_bytes - _CONTEXT_BYTES * len(self._processes)))

        def compile_in(process: Process) -> None:
            self._ask(process, "start", None, self._compile_deadline)
            for index, (job, owner) in enumerate(self._jobs):
                if owner is process and CONTENDERS[job.contender].compiling:
                    with memory.reserved(job.workload.footprint):
                        reply = self._ask(process, "compile", job.workload.key, self._compile_deadline)
                    progress(job, reply)
                    # With the device to itself the job may well fit.
                    self._compiled[index] = {} if reply.get("out_of_memory") else reply

        with ThreadPoolExecutor(len(self._processes)) as threads:
            try:
                list(threads.map(compile_in, self._processes.values()))
            except BaseException:
                # Leaving the pool waits for its threads, so after Ctrl-C they must find nothing left to do.
                self._compile_deadline = 0
                for process in self._processes.values():
                    process.kill()
                raise

    def measure(self) -> Iterator[tuple[Job, dict[str, Any]]]:
        for index, (job, process) in enumerate(self._jobs):
            result = self._compiled.get(index, {})
            if "error" not in result:
                result = result | self._ask(process, "measure", job.workload.key, self._deadline)
            yield job, result

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.stop()
