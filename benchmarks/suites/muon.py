"""orthogonalize beside gram-newton-schulz, and Muon's step beside torch's. --tokens counts matrices, --width is n."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import nnkit
from benchmarks.workload import FORWARD, STEP, Step, Workload
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS

SHAPES = ((128, 1536, 2048), (32, 4096, 4096))
# For the peer: its default, and the fewest restarts with which ten steps can stay finite.
_RESTARTS = {5: [2], 10: [3, 6]}
_ITERATIONS = ("nnkit", "gram_newton_schulz", "gram_uncompiled", "eager")


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    for count, n, m in SHAPES:
        count, n, m = options.tokens or count, options.width or n, (options.width or n) * m // n
        for steps in (10, 5):
            builders = {name: partial(_iteration_step, contender=name) for name in _ITERATIONS}
            sizes = {"n": n, "m": m, "steps": f"{steps} steps"}
            yield Workload("muon", "orthogonalize", FORWARD, count, sizes, builders, kernels=(n, m))
        builders = {name: partial(_optimizer_step, contender=name) for name in ("nnkit", "torch_muon")}
        yield Workload("muon", "Muon", STEP, count, {"n": n, "m": m}, builders, kernels=(n, m), compile_tokens=1)


def _matrices(workload: Workload, device: torch.device) -> Tensor:
    return torch.randn(workload.tokens, workload.sizes["n"], workload.sizes["m"], dtype=workload.dtype, device=device)


def _iteration_step(workload: Workload, device: torch.device, contender: str) -> Step:
    x, steps = _matrices(workload, device), DEEPSEEK_STEPS[: int(workload.sizes["steps"].split()[0])]
    iterate: Callable[[Tensor], Tensor] = partial(nnkit.ops.orthogonalize, coefficients=steps)
    if contender.startswith("gram"):
        from gram_newton_schulz import GramNewtonSchulz

        # Its default adds a CUDA graph, which would copy the input.
        compiled = {"fullgraph": True, "dynamic": False} if contender == "gram_newton_schulz" else None
        restarts = {"gram_newton_schulz_reset_iterations": _RESTARTS[len(steps)]}
        iterate = GramNewtonSchulz(ns_coefficients=steps, compile_kwargs=compiled, **restarts)
    exact = nnkit.functional.orthogonalize(x[-1].double(), coefficients=steps)
    error = (iterate(x)[-1] - exact).norm() / exact.norm()
    return Step(partial(iterate, x), error_ppm=round(1e6 * error.nan_to_num(1).item()))


def _optimizer_step(workload: Workload, device: torch.device, contender: str) -> Step:
    """torch's takes no stacks, so each matrix is a parameter."""
    params = [nn.Parameter(each.clone()) for each in _matrices(workload, device)]
    for param, grad in zip(params, _matrices(workload, device), strict=True):
        param.grad = grad
    return Step((nnkit.Muon(params, 1e-3) if contender == "nnkit" else torch.optim.Muon(params, ns_steps=10)).step)
