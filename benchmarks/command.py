"""The command line that the suites share, and the JSON that it writes."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import platform
import re
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, suites, tables
from benchmarks.contenders import CONTENDERS
from benchmarks.grids import int4_tables, topk_tables
from benchmarks.schedule import Job, Schedule

_DISTRIBUTIONS = ("triton", "transformer_engine", "tile_kernels", "tilelang", "transformers")
# Writing hundreds of results after each one would take longer than timing some of them.
_SAVE_EVERY_S = 2


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, got {text!r}: {error}") from None


def _parser(suite: str, program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    add = parser.add_argument
    add("--only", nargs="+", type=_pattern, metavar="REGEX", help="workloads whose key matches one (see --list)")
    add("--contenders", nargs="+", choices=list(CONTENDERS), help="default: all that are installed")
    add("--out", type=Path, default=Path("runs", f"benchmarks-{suite}.json"), help="default: %(default)s")
    add("--time-limit", type=_positive, default=480, metavar="S", help="for the whole run (default: %(default)s)")
    add("--job-limit", type=_positive, default=180, metavar="S", help="to compile or time one job (%(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the kernels in Triton's interpreter")
    add("--tokens", type=_positive, help="replaces every workload's token count")
    add("--width", type=_positive, help="replaces every workload's width")
    add("--list", action="store_true", help="print the workloads and their contenders, and stop")
    return parser


def select_jobs(suite: str, options: argparse.Namespace) -> list[Job]:
    workloads = suites.workloads(suite, options.tokens, options.width)
    chosen = {key for key in workloads if any(re.search(pattern, key) for pattern in options.only or [""])}
    # A ratio needs both sides in one run.
    chosen |= {workloads[key].baseline or key for key in chosen}
    return [
        Job(workload, name)
        for key, workload in workloads.items()
        for name, contender in CONTENDERS.items()
        if key in chosen and contender.runs(workload)
        if (name in options.contenders if options.contenders else contender.available(options.device))
    ]


def _versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _command(program: str) -> str:
    """What was typed, less the output file."""
    out = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    out.add_argument("--out")
    return f"{program} {shlex.join(out.parse_known_args()[1])}".strip()


def _save(run: dict[str, Any], path: Path) -> None:
    """A run that is killed leaves the previous version whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(run, indent=1, default=str) + "\n")
    draft.replace(path)


def _run(run: dict[str, Any], jobs: list[Job], options: argparse.Namespace) -> None:
    start = saved = time.monotonic()

    def progress(job: Job, reply: dict[str, Any]) -> None:
        outcome = reply.get("error") or (f"{reply['elapsed_us']:.1f} µs" if "elapsed_us" in reply else "compiled")
        sys.stderr.write(f"{time.monotonic() - start:4.0f} s  {job.workload.key}  {job.contender}: {outcome}\n")

    settings = {"suite": run["suite"], "device": options.device, "tokens": options.tokens, "width": options.width}
    with contextlib.closing(Schedule(jobs, options.time_limit, options.job_limit, **settings)) as schedule:
        schedule.compile(torch.cuda.mem_get_info()[0] if options.device == "cuda" else 0, progress)
        run["copy_bytes_per_s"] = measure.copy_bandwidth(torch.device(options.device))
        torch.cuda.empty_cache()
        for job, result in schedule.measure():
            progress(job, result)
            record = run["workloads"].setdefault(job.workload.key, job.workload.record() | {"results": {}})
            record["results"][job.contender] = result
            if time.monotonic() - saved > _SAVE_EVERY_S:
                _save(run, options.out)
                saved = time.monotonic()


def main(suite: str, program: str, description: str | None) -> None:
    options = _parser(suite, program, description).parse_args()
    jobs = select_jobs(suite, options)
    if not jobs:
        sys.exit(f"{program}: no workload matches --only and --contenders; --list alone shows them all")
    if options.list:
        for key in dict.fromkeys(job.workload.key for job in jobs):
            print(key, *(job.contender for job in jobs if job.workload.key == key))
        return
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"{program}: needs a CUDA device; --device cpu --tokens 8 --width 128 only checks that it runs")
    for name in options.contenders or ():
        if not CONTENDERS[name].available(options.device):
            sys.exit(f"{program}: {name} must be installed" + CONTENDERS[name].needs_gpu * ", and needs a CUDA device")

    run: dict[str, Any] = {
        "suite": suite,
        "command": _command(program),
        "date": datetime.date.today().isoformat(),
        "card": torch.cuda.get_device_name() if options.device == "cuda" else "CPU",
        "versions": _versions(),
        "copy_bytes_per_s": None,
        "workloads": {},
    }
    _save(run, options.out)
    # The workers are in sessions of their own, so they must be stopped from here.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(run, jobs, options)
    except KeyboardInterrupt:
        sys.exit(f"{program}: interrupted; the results so far are in {options.out}")
    finally:
        _save(run, options.out)
    print(tables.summary(run), *topk_tables.findings(run), *int4_tables.findings(run), f"Wrote {options.out}", sep="\n")
    if any("error" in record["results"].get("nnkit", {}) for record in run["workloads"].values()):
        sys.exit(1)
