"""Uses the library on the stand-in NPU, and prints what came of each scenario for test_other_devices.py."""

import contextlib
import functools
import io
import json
import sys
import traceback
import warnings
from unittest import mock

import torch

import nnkit
from nnkit import _signature
from nnkit._diagnose.command import main
from nnkit.functional.moe.experts import _weighted_swiglu
from tests.ascend import stand_in_npu
from tests.ascend.stand_in_npu import NPU
from tests.cases import CASES
from tests.cases.case import Maker
from tests.every_module.test_contract import MODULES
from tests.harness import map_tensors, run, tensors_in


class GuardedCuda:
    """`torch.cuda` for everyone but nnkit."""

    cuda = torch.cuda

    def __getattr__(self, name):
        assert not sys._getframe(1).f_globals["__name__"].startswith("nnkit"), f"nnkit uses torch.cuda.{name}"
        return getattr(self.cuda, name)


def results(module, arguments, device):
    outputs = tensors_in(module(*map_tensors(lambda tensor: tensor.to(device), arguments)))
    assert all(output.device == device for output in outputs)
    if tracked := [output.float().sin().sum() for output in outputs if output.requires_grad]:
        sum(tracked).backward()
    return [each.cpu() for each in outputs + [param.grad for param in module.parameters() if param.grad is not None]]


def as_on_the_cpu(build, arguments, dtype):
    on_cpu, on_npu = build(dtype=dtype), build(dtype=dtype, device=NPU)
    on_npu.load_state_dict(on_cpu.state_dict())
    arguments = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, arguments())
    torch.testing.assert_close(results(on_npu, arguments, NPU), results(on_cpu, arguments, torch.device("cpu")))


def module_as_on_the_cpu(build, arguments):
    for dtype in (torch.float32, torch.bfloat16):
        as_on_the_cpu(build, arguments, dtype)


def host_table():
    layer = nnkit.Engram(8, 31, heads=1, row_width=4, storage="host", sparse=True, device=NPU)
    (table,), _ = nnkit.split_parameters(layer)
    before, rows = table.detach().clone(), torch.randint(31, (2, 3, 2), device=NPU)
    layer.prefetch(rows)
    layer(torch.randn(2, 3, 4, 8, device=NPU), rows).square().sum().backward()
    assert table.is_cpu and table.grad.is_sparse
    assert nnkit.clip_grad_norm_(layer.parameters(), 1.0, foreach=False) > 0
    nnkit.SinkhornOptimizer([table], 0.1).step()
    assert set((table != before).any(1).nonzero().flatten().tolist()) == set(rows.flatten().tolist())


def optimizer():
    start, grads = torch.randn(9, 5).bfloat16(), torch.randn(2, 9, 5).bfloat16()
    ends = []
    for device in ("cpu", NPU):
        table, state = start.to(device, copy=True).requires_grad_(), None
        for grad in grads:
            stepper = nnkit.SinkhornOptimizer([table], torch.tensor(0.1), weight_decay=0.1, stochastic_rounding=True)
            stepper.load_state_dict(state or stepper.state_dict())
            table.grad = grad.to(device, copy=True)
            nnkit.clip_grad_norm_(table, 1.0, foreach=False)
            stepper.step()
            state = stepper.state_dict()
        ends.append(table.detach().cpu())
    assert torch.equal(*ends) and not torch.equal(ends[0], start)


def hybrid_optimizer():
    """There AdamW is not fused, and Muon multiplies in bfloat16."""
    start, steps = torch.nn.Sequential(torch.nn.Linear(24, 8), torch.nn.LayerNorm(8).bfloat16()), []
    grads = [[scale * torch.randn_like(param) for param in start.parameters()] for scale in (1, torch.nan, 9)]
    for device in ("cpu", NPU):
        model = torch.nn.ParameterList(param.detach().to(device, copy=True) for param in start.parameters())
        stepper = nnkit.HybridOptimizer(model, 0.1)
        for own in grads:
            for param, grad in zip(model, own, strict=True):
                param.grad = grad.to(device, copy=True)
            with warnings.catch_warnings(action="ignore"):
                stepper.step()
        assert stepper.skipped_steps == 1
        steps.append([new.detach().cpu().float() - old for new, old in zip(model, start.parameters(), strict=True)])
    assert all(0 < theirs.norm() > 50 * (ours - theirs).norm() for theirs, ours in zip(*steps, strict=True))


def autocast_and_balancing():
    layer, x = nnkit.MoE(8, 8, 4, 2, shared_experts=0, device=NPU), torch.randn(5, 8, device=NPU)
    with torch.autocast("npu", torch.bfloat16):
        routing = layer.gate(x)
        out = layer.experts(x, routing.indices, routing.weights)
    assert (out.dtype, routing.logits.dtype) == (torch.bfloat16, torch.float32)
    out.sum().backward()
    nnkit.balance_experts(layer, 0.01)
    assert layer.gate.e_score_correction_bias.any()


def grouped_calls_of(indices, dtype=torch.bfloat16, width=6, size=5, experts=4, backend="tilelang"):
    """Compares the experts with a CPU's, and gives the `group_type` of each grouped product that they took."""
    case = CASES["moe_experts"]
    arguments = case.inputs(Maker((len(indices),), dtype, "cpu"), width, size, experts, len(indices[0]))
    arguments["indices"] = torch.tensor(indices)
    stand_in_npu.grouped_calls.clear()
    # The op as that backend runs it, with the definition in place of the kernel that this device cannot run.
    with (
        mock.patch("nnkit.backend.select", lambda *_: backend),
        mock.patch("nnkit.ops.moe.experts._weighted_swiglu", lambda _, *rest: _weighted_swiglu(*rest)),
        mock.patch.dict(_signature.KNOWN, clear=True),
    ):
        on_npu = run(case, case.op, arguments, lambda tensor: tensor.to(NPU, copy=True))
    torch.testing.assert_close([each.cpu() for each in on_npu.tensors], run(case, case.op, arguments).tensors)
    return sorted(stand_in_npu.grouped_calls)


def grouped_experts():
    """Each of the two products and its two gradients is one call, and the host reads no load."""
    skipped_and_empty = [[0, 3], [-1, 3], [4, 0]]
    with mock.patch.object(stand_in_npu.OnNPU, "tolist", None):
        assert grouped_calls_of(skipped_and_empty) == [0, 0, 0, 0, 2, 2]
        for indices, sizes in (([[-1, -1]], {}), ([[0, 1023]], {"experts": 1024}), ([[0, 0]], {"experts": 1})):
            assert grouped_calls_of(indices, **sizes) == [0, 0, 0, 0, 2, 2]
    # The second product is a float32 one.
    assert grouped_calls_of(skipped_and_empty, torch.float16) == [0, 0, 2]


def experts_past_the_grouped_products_limits():
    for indices, sizes in (([[0, 1024]], {"experts": 1025}), ([[0, 1]], {"width": 65536}), ([[0, 1]], {"width": 1})):
        assert not grouped_calls_of(indices, **sizes)
    assert not grouped_calls_of([[2]])
    assert not grouped_calls_of([[0, 1]], torch.float32)
    assert not grouped_calls_of([[0, 1]], backend="eager")


def command(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main(argv), output.getvalue()


SCENARIOS = {name: functools.partial(module_as_on_the_cpu, *entry) for name, entry in MODULES.items()} | {
    each.__name__: each
    for each in (
        *(host_table, optimizer, hybrid_optimizer, autocast_and_balancing),
        *(grouped_experts, experts_past_the_grouped_products_limits),
    )
}

if __name__ == "__main__":
    torch.cuda, report = GuardedCuda(), {"errors": {}}
    # As torch_npu's transfer_to_npu does, for programs that were written for CUDA.
    stand_in_npu.OnNPU.is_cuda = True
    with stand_in_npu.running(), warnings.catch_warnings(record=True, action="always") as caught:
        for name, scenario in SCENARIOS.items():
            torch.manual_seed(0)
            try:
                report["errors"][name] = scenario()
            except Exception:
                report["errors"][name] = traceback.format_exc()
        report["warnings"] = [str(each.message) for each in caught if each.category is RuntimeWarning]
        report["choices"] = command()
        report["check"] = command("check", "--backend", "eager", "--size", "odd")
        report["default check"] = command("check", "--ops", "pack_int4")
    print(json.dumps(report))
