"""The TileLang kernels beside the Triton ones, on a CUDA GPU."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.suites import ops
from benchmarks.workload import Workload
from tests.harness import IMPLEMENTED


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    for each in ops.of_cases(options):
        if "tilelang" in IMPLEMENTED.get(each.name, ()) and not each.details.get("decoding"):
            yield replace(each, table="tilelang", contenders={**each.contenders, "tilelang": each.contenders["nnkit"]})
