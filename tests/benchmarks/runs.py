"""Helpers for running the benchmarks at tiny sizes. No test judges speed."""

import shlex

from benchmarks import suites
from benchmarks.__main__ import main, parse, select_jobs
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Results


def workloads(arguments):
    return suites.workloads(parse(shlex.split(arguments)))


def jobs(arguments):
    """With every contender, installed or not, unless `arguments` names some."""
    options = parse(shlex.split(arguments))
    options.contenders = options.contenders or list(CONTENDERS)
    return select_jobs(options)


def run(arguments, folder):
    main([*shlex.split(arguments), "--out", str(folder / "run.json")])
    return Results.load(folder / "run.json")


def results_of(found):
    """The one workload's results."""
    (record,) = found.workloads.values()
    return record["results"]
