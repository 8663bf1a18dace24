"""Runs jobs in two phases: all processes compile at once, and then each job has the device to itself.

A step is timed by the process that compiled it, so the second phase neither starts nor compiles anything.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import CONTENDERS
from benchmarks.workload import Result, Workload

_CORES = os.cpu_count() or 1
_CONTEXT_BYTES = 800 * 2**20
# The part of the time limit that compiling may take.
_COMPILE_SHARE = 0.6


class Job(NamedTuple):
    workload: Workload
    contender: str


class Process:
    """A worker that starts on the first request, and again after it was lost. A crash or a time-out is an error."""

    def __init__(self, command: Sequence[str], environment: dict[str, str]) -> None:
        self._command, self._environment = command, os.environ | environment
        self._child: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        # Unbuffered, so that `select` sees every line. In its own group, so that `stop` ends its compilers too.
        self._child = subprocess.Popen(
            self._command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=Path(__file__).parents[1],
            env=self._environment,
            start_new_session=True,
        )
        return self._child

    def ask(self, action: str, key: str | None, seconds: float) -> Result:
        """The lines of the reply, merged. Its last says whether the process is still usable."""
        if seconds <= 0:
            return {"error": "not reached within the time limit"}
        child, deadline, reply = self._child or self._start(), time.monotonic() + seconds, Result()
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps([action, key]).encode() + b"\n")
        while "usable" not in reply:
            if not select.select([child.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                return reply | self._lost(f"no answer within {seconds:.0f} s")
            line = child.stdout.readline()
            if not line.endswith(b"\n"):
                return reply | self._lost("the process crashed")
            reply |= json.loads(line)
        if not reply.pop("usable"):
            self.stop()
        return reply

    def _lost(self, reason: str) -> Result:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        self.stop()
        return {"error": reason, "traceback": log}

    def kill(self) -> None:
        """Does not wait. Another thread may be in `ask`, which then returns an error."""
        if child := self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        child, self._child = self._child, None
        if child:
            # Leaving these closes the pipes and the log, and waits until the device's memory is free.
            with child, self._log:
                pass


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
    """The process that compiles each job, as its contender and a number."""
    groups: dict[str, dict[object, int]] = {}
    places = []
    for workload, name in jobs:
        seen = groups.setdefault(name, {})
        group = seen.setdefault(workload.kernels or str(workload.sizes), len(seen))
        processes = CONTENDERS[name].brief_processes if workload.brief else CONTENDERS[name].processes
        places.append((name, group % min(processes, max(1, cores // 2))))
    return places


def _compiles(job: Job) -> bool:
    has_step = job.workload.contenders[job.contender] is not None and job.workload.compile_tokens != 0
    return has_step and CONTENDERS[job.contender].compiling is not None


class Runner:
    def __init__(self, jobs: list[Job], options: argparse.Namespace) -> None:
        self._jobs, self._options, now = jobs, options, time.monotonic()
        self._deadline = now + options.time_limit
        self._compile_deadline = now + options.time_limit * (1 if options.warm_up_only else _COMPILE_SHARE)
        places = assign(jobs, _CORES)
        shared = {place: self._worker(place[0]) for place in places}
        # For each job, the process that compiles it and the one that measures it.
        self._compilers = [shared[place] for place in places]
        self._timers = [
            self._worker(job.contender) if job.workload.measure else shared[place]
            for job, place in zip(jobs, places, strict=True)
        ]
        self._compiled: dict[int, Result] = {}
        self._threads: list[ThreadPoolExecutor] = []

    def _worker(self, contender: str) -> Process:
        # Restarting the profiler's back end is slow, and unsafe beside CUDA graphs.
        environment = {"TEARDOWN_CUPTI": "0"}
        if self._options.device == "cpu":
            environment["TRITON_INTERPRET"] = "1"
        if self._options.processes > 1:
            environment["OMP_NUM_THREADS"] = "1"
        if not any(job.workload.measure for job in self._jobs):
            # Many processes compile ops at once, and each would otherwise start a helper per core.
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
        settings = json.dumps(vars(self._options), default=str)
        return Process([sys.executable, "-m", "benchmarks.worker", contender, settings], environment)

    def _ask(self, process: Process, action: str, key: str | None, deadline: float) -> Result:
        start = time.monotonic()
        reply = process.ask(action, key, min(self._options.job_limit, deadline - start))
        return reply | {f"{action}_s": round(time.monotonic() - start, 1)}

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
        self._threads.append(ThreadPoolExecutor(max(1, threads)))
        return self._threads[-1].map(function, items)

    def compile(self, free_bytes: float, progress: Callable[[Job, Result], None]) -> None:
        memory = _Memory(max(2**30, 0.85 * free_bytes - _CONTEXT_BYTES * len(set(self._compilers))))
        waiting = [index for index, job in enumerate(self._jobs) if _compiles(job)]

        def compile_in(process: Process) -> None:
            self._ask(process, "start", None, self._compile_deadline)
            for index in (index for index in waiting if self._compilers[index] is process):
                job = self._jobs[index]
                with memory.reserved(job.workload.footprint):
                    reply = self._ask(process, "compile", job.workload.key, self._compile_deadline)
                progress(job, reply)
                # With the device to itself the job may well fit.
                self._compiled[index] = {} if reply.get("out_of_memory") else reply
            if process not in self._timers:
                process.stop()

        # Those that only measure load their code meanwhile.
        timers = [] if self._options.warm_up_only else list(dict.fromkeys(self._timers))
        compilers = dict.fromkeys(self._compilers[index] for index in waiting)
        processes = [*compilers, *[each for each in timers if each not in compilers][:_CORES]]
        list(self._map(compile_in, processes, len(processes)))

    def measure(self) -> Iterator[tuple[Job, Result]]:
        def measure_job(index: int) -> tuple[Job, Result]:
            job, process, result = self._jobs[index], self._timers[index], self._compiled.get(index, {})
            if "error" not in result:
                result = result | self._ask(process, "measure", job.workload.key, self._deadline)
            if job.workload.measure:
                process.stop()
            return job, result

        if self._options.processes > 1:
            return self._map(measure_job, range(len(self._jobs)), self._options.processes)
        # One at a time, so that saving a result does not compete with timing the next.
        return map(measure_job, range(len(self._jobs)))

    def close(self) -> None:
        # After Ctrl-C, the threads must find nothing left to do.
        self._deadline = self._compile_deadline = 0
        processes = {*self._compilers, *self._timers}
        for process in processes:
            process.kill()
        for threads in self._threads:
            threads.shutdown()
        for process in processes:
            process.stop()
