"""Compiles the kernels that the ops launch, for a GPU that need not be there, and prints a JSON report.

    python -m tests.ahead_of_time sm_90

It runs the real launchers on meta tensors with a stand-in driver, so it compiles what a GPU would get.
`--quick` leaves out the variants that are longest to compile, and `--tuned` all but each op's first.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import nnkit
from nnkit.backend import IMPLEMENTED
from nnkit.kernels.triton import launch, tiles
from nnkit.ops.engram.lookup import copy_rows
from nnkit.ops.moe import experts
from nnkit.ops.sinkhorn.finalize import descend
from nnkit.ops.sinkhorn.step import step
from nnkit.ops.sinkhorn.update import advance
from tests.cases import CASES
from tests.cases.case import Maker, Shape
from tests.harness import leaves, map_tensors, prepare, tensors_in

# sm_80's limit is that of sm_86 and sm_89, which get the same tiles.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), tiles.Hardware(108, False, has_tf32=True), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), tiles.Hardware(132, True, True, has_gluon=True), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), tiles.Hardware(148, True, has_tf32=True), 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), tiles.Hardware(170, False, has_tf32=True), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), tiles.Hardware(304, False, has_tf32=False), 64 * 1024),
}


def compile_instead_of_launching(name):
    """Returns a dict that collects every compiled kernel."""
    target, hardware, _ = TARGETS[name]
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    tiles.hardware = lambda device: hardware
    nnkit.backend.why_not_on = lambda *_: None
    launch.current_gpu, launch.raw_stream = driver.get_current_device, driver.get_current_stream
    nnkit.set_backend("triton")
    compiled, run = {}, triton.JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel
        return SimpleNamespace(run=lambda *_: None, function=None, packed_metadata=None)

    triton.JITFunction.run = warm_up
    return compiled


def resources(kernel):
    if "amdgcn" in kernel.asm:
        spilled = 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
        registers = int(re.search(r"\.vgpr_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    memory = {"shared": kernel.metadata.shared, "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0}
    return {"kernel": kernel.name, "registers": registers, "spilled": spilled, **memory}


def trace(case, tokens, dtype, sizes):
    arguments = map_tensors(lambda tensor: tensor.to("meta"), case.inputs(Maker((tokens,), dtype, "cpu"), **sizes))
    arguments = prepare(case, arguments)
    tracked = [output for output in tensors_in(case.op(**arguments)) if output.requires_grad]
    if tracked:
        torch.autograd.grad(tracked, leaves(case, arguments), [torch.empty_like(output) for output in tracked])


def trace_experts_under_autocast(tokens):
    """bfloat16 products with float32 matrices, whose gradients need the most shared memory."""
    x, indices = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta"), torch.empty(tokens, 8, device="meta")
    inputs = (x, indices.new_empty(2, 1536, 2048), indices.new_empty(2, 2048, 768), indices.long(), indices)
    out, pre = experts.experts_forward("triton", *inputs, None, True)
    by_row = experts.experts_backward("triton", out, *inputs, pre, None, [True] * 4)[3:]
    experts.gate_up_backward("triton", *inputs[:2], *by_row)
    # Only float16 launches this, and that variant is slow to compile. Launchers load after the stand-in is in place.
    from nnkit.kernels.triton.moe.experts_rows import spread_tokens

    spread_tokens(x.half(), indices.int(), indices)


def trace_large_tables(count):
    """What no case reaches: an FP8 lookup, and the passes of a sparse or staged step, whose sizes need values."""
    ids, rows, table = torch.empty(count, dtype=torch.int64), torch.empty(count, 256), torch.empty(999, 256)
    ids, rows, table, scale = (each.to("meta") for each in (ids, rows, table, torch.empty(256)))
    nnkit.Engram(8, 999, row_width=256, fp8=True, device="meta").embed(ids)
    row_scale, flags = rows.new_empty(count), (rows.new_empty((), dtype=torch.bool), rows.new_empty(()))
    advance("triton", rows, None, row_scale, table, *flags, 0.9, True, 1e-20, ids, table.new_empty(999))
    step("triton", table, row_scale, scale, 1e-20, ids)
    for weight in (table.bfloat16(), table.half()):
        rule = (scale, 1e-20, 1.0, weight, table.new_empty(()), 0.0, ids.new_empty(()))
        descend("triton", table, row_scale, *rule, ids, ids)
    host_table = torch.empty(999, 256)
    copy_rows("triton", ids, host_table, rows)
    descend("triton", rows, row_scale, scale, 1e-20, 1.0, host_table, table.new_empty(()), 0.0, None, None, ids)


def main(name, *flags):
    compiled, report = compile_instead_of_launching(name), []

    def record(op, variant, run, warm_ups):
        known = len(compiled)
        for tokens in warm_ups:
            run(tokens)
        first = len(compiled)
        for tokens in (1, 2, 17, 700):
            run(tokens)
        kernels = [resources(kernel) for kernel in list(compiled.values())[known:]]
        report.append({"op": op, "variant": variant, "kernels": kernels, "again": len(compiled) - first})

    for case in (CASES[op] for op in IMPLEMENTED):
        wide_example = case.example | ({"width": 4096} if "width" in case.example else {})
        shape = case.shapes[0] if case.shapes else Shape(0, wide_example)
        for variant in case.variants[: 1 if "--tuned" in flags else None]:
            if not (variant.slow and "--quick" in flags):
                sizes = shape.sizes | variant.sizes | ({} if name == "sm_90" else variant.quicker_sizes)
                run = functools.partial(trace, case, dtype=variant.dtype or shape.dtype, sizes=sizes)
                record(case.name, variant.name, run, case.token_classes)
    record("moe_experts", "autocast", trace_experts_under_autocast, CASES["moe_experts"].token_classes)
    record("large tables", "tuned", trace_large_tables, (48,))
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
