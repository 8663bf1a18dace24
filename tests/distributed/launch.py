"""Runs many scenarios in one set of ranks, since starting those takes longer than any scenario."""

import datetime
import faulthandler
import functools
import importlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
FILES = ("training", "sharding", "exchanges", "optimizer", "muon", "hybrid", "checkpoints")
# A collective that some rank never joins fails after this long.
PATIENCE = datetime.timedelta(seconds=90)


def cases(*values):
    """Run a scenario once for each value."""

    def mark(function):
        function.cases = values
        return function

    return mark


@functools.cache
def scenarios():
    """Each function named `scenario_*`, by the name that its test gets. It takes a folder that the ranks share."""
    found = {}
    for file in FILES:
        for name, function in vars(importlib.import_module(f"tests.distributed.{file}")).items():
            if name.startswith("scenario_"):
                name = name.removeprefix("scenario_")
                if not hasattr(function, "cases"):
                    found[name] = function
                for case in getattr(function, "cases", ()):
                    found[f"{name}-{case}"] = functools.partial(function, case=case)
    return found


def run(names, folder, ranks=2, backend="gloo", device="cpu", stall=180, limit=1200):
    """Each scenario's failures, as text. The ranks may be out of step after one, so the rest get new ranks.

    A scenario fails after `stall` seconds, and all that are left fail after `limit`.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    failures, deadline = {}, time.monotonic() + limit
    for attempt in itertools.count():
        left = [name for name in names if name not in failures]
        if not left or time.monotonic() > deadline:
            return failures | dict.fromkeys(left, f"not run, as the {limit} seconds were spent")
        work = folder / f"launch{attempt}"
        work.mkdir()
        command = [sys.executable, "-m", __spec__.name, str(work), backend, device, str(ranks)]
        logs = [work / f"{rank}.log" for rank in range(ranks)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                with log.open("w") as out:
                    arguments = [*command, str(rank), json.dumps(left)]
                    processes.append(subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=out, stderr=out))
            outcome = _watch(processes, work, stall, deadline)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        output = "\n".join([outcome, *(f"rank {rank}:\n{log.read_text()}" for rank, log in enumerate(logs))])
        if not (work / left[0]).exists():
            return failures | dict.fromkeys(left, output)
        for name in left:
            passed = all((work / name / f"passed{rank}").exists() for rank in range(ranks))
            failures[name] = "" if passed else output
            if not passed:
                break


def _watch(processes, work, stall, deadline):
    """Wait for the ranks to end, or for one to fail or hang. Returns which it was."""
    begun, last_begun = 0, time.monotonic()
    while None in (codes := [process.poll() for process in processes]):
        if any(codes):
            # For the others to write their own errors.
            time.sleep(0.5)
            break
        if (count := len(os.listdir(work))) != begun:
            begun, last_begun = count, time.monotonic()
        if time.monotonic() > min(last_begun + stall, deadline):
            for process in processes:
                # Python then prints where each thread stands.
                process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
            return "out of time"
        time.sleep(0.05)
    return f"exit codes {codes}"


def _serve(work, backend, device, ranks, rank, names):
    from tests.conftest import _quicker_interpreter

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _quicker_interpreter.__wrapped__()
    known = scenarios()
    if device == "cuda":
        # All ranks share one card. Until CUDA has started, a mesh would pick a card by the rank.
        torch.cuda.set_device(0)
        torch.cuda.init()
    dist.init_process_group(backend, f"file://{work}/store", PATIENCE, ranks, rank)
    for name in names:
        (work / name).mkdir(exist_ok=True)
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            known[name](work / name)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (work / name / f"passed{rank}").write_text(f"{time.monotonic() - start:.2f} s\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), *sys.argv[2:4], *map(json.loads, sys.argv[4:]))
