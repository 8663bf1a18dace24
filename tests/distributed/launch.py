"""Runs many scenarios in one set of CPU ranks, since starting those takes longer than any scenario."""

import datetime
import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
FILES = ("training", "sharding", "exchanges", "optimizer", "checkpoints")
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


def run(names, folder, ranks=2):
    """Each scenario's failures, as text. The ranks may be out of step after one, so the rest get new ranks."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    failures = {}
    for attempt in itertools.count():
        if not (left := [name for name in names if name not in failures]):
            return failures
        work = folder / f"launch{attempt}"
        work.mkdir()
        command = [sys.executable, "-m", __spec__.name, str(work), str(ranks)]
        logs = [work / f"{rank}.log" for rank in range(ranks)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                with log.open("w") as out:
                    arguments = [*command, str(rank), json.dumps(left)]
                    processes.append(subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=out, stderr=out))
            for process in processes:
                process.wait(600)
        finally:
            for process in processes:
                process.kill()
        output = "\n".join(f"rank {rank}:\n{log.read_text()}" for rank, log in enumerate(logs))
        if not (work / left[0]).exists():
            return failures | dict.fromkeys(left, output)
        for name in left:
            passed = all((work / name / f"passed{rank}").exists() for rank in range(ranks))
            failures[name] = "" if passed else output
            if not passed:
                break


def _serve(work, ranks, rank, names):
    from tests.conftest import _quicker_interpreter

    _quicker_interpreter.__wrapped__()
    known = scenarios()
    dist.init_process_group("gloo", f"file://{work}/store", PATIENCE, ranks, rank)
    for name in names:
        (work / name).mkdir(exist_ok=True)
        torch.manual_seed(0)
        try:
            known[name](work / name)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (work / name / f"passed{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4]))
