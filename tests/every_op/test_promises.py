"""What every op promises besides its values: purity, determinism and fitting into torch."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import nnkit
from nnkit._signature import KNOWN
from nnkit.backend import IMPLEMENTED
from tests.cases.case import Maker
from tests.harness import (
    assert_matches_definition,
    assert_same_bits,
    cases_where,
    every_case,
    example,
    kernel_cases,
    leaves,
    map_tensors,
    prepare,
    run,
    tensors_in,
    upstream,
)

differentiable_cases = cases_where(lambda case: case.differentiable)


@every_case
def test_inputs_stay_unchanged_and_backward_runs_twice(case, backend, device):
    original = example(case, device)
    arguments = prepare(case, original)
    tracked = [output for output in tensors_in(case.op(**arguments)) if output.requires_grad]
    if case.differentiable:
        incoming = upstream(tracked)
        first, second = (
            torch.autograd.grad(tracked, leaves(case, arguments), incoming, retain_graph=True) for _ in range(2)
        )
        assert_same_bits(first, second)
        assert_same_bits(incoming, upstream(tracked))
    for name, value in original.items():
        if name in case.mutates:
            assert arguments[name]._version > 0 and not torch.equal(arguments[name], value)
        elif tensors_in(value):
            assert_same_bits(arguments[name], value)


@every_case
def test_every_run_gives_the_same_bits(case, backend, device):
    arguments = example(case, device, (3000,) if device.type == "cuda" else (40,))
    assert_same_bits(run(case, case.op, arguments).tensors, run(case, case.op, arguments).tensors)


@kernel_cases
def test_a_replayed_plan_gives_the_bits_of_a_first_call(case, triton_backend, device):
    def draw(seed, copy):
        return run(case, case.op, case.inputs(Maker((3,), torch.bfloat16, device, seed), **case.example), copy).tensors

    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    for copy in (torch.clone, strided):
        first, _recorded, other, again = (draw(seed, copy) for seed in (0, 1, 2, 0))
        assert any(callable(plan) for plan in KNOWN.values())
        assert_same_bits(again, first)
        KNOWN.clear()
        assert_same_bits(other, draw(2, copy))


@differentiable_cases
def test_outputs_have_the_same_bits_without_gradients(case, backend, device):
    arguments = example(case, device)
    with torch.inference_mode():
        untracked = case.op(**arguments)
    assert_same_bits(untracked, run(case, case.op, arguments).outputs)


@cases_where(lambda case: not case.follows_autocast)
def test_autocast_changes_nothing(case, backend, device):
    arguments = example(case, device, dtype=torch.float32)
    under_autocast = torch.autocast(device.type, torch.bfloat16)(case.op)
    assert_same_bits(run(case, under_autocast, arguments).tensors, run(case, case.op, arguments).tensors)


@differentiable_cases
@pytest.mark.parametrize("frozen", [slice(0, 1), slice(1, None)], ids=["first", "others"])
def test_some_inputs_frozen(case, frozen, backend, device):
    tracked = tuple(name for name in case.differentiable if name not in case.differentiable[frozen])
    assert_matches_definition(replace(case, differentiable=tracked), example(case, device))


@differentiable_cases
def test_checkpointing(case, backend, device):
    def checkpointed(**arguments):
        return checkpoint(
            lambda *values: case.op(**dict(zip(arguments, values, strict=True))),
            *arguments.values(),
            use_reentrant=False,
        )

    arguments = example(case, device)
    assert_same_bits(run(case, checkpointed, arguments).tensors, run(case, case.op, arguments).tensors)


@differentiable_cases
def test_backward_keeps_the_backend_of_forward(case, backend, device):
    def then_switch(**arguments):
        outputs = case.op(**arguments)
        # Any op that chose again would raise on this one.
        nnkit.backend.setting.name = "unknown"
        return outputs

    arguments = example(case, device)
    expected = run(case, case.op, arguments)
    assert_same_bits(run(case, then_switch, arguments).grads, expected.grads)


@every_case
def test_compiles_to_one_graph(case, backend, device):
    fused = backend in IMPLEMENTED.get(case.name, ())
    torch.compiler.reset()
    # Inductor would spend most of the suite's time building C++ for the eager definitions.
    compiler = "inductor" if fused and device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **arguments: case.op(**arguments), fullgraph=True, backend=compiler)
    for tokens in (7, 33):
        assert_matches_definition(case, example(case, device, (tokens,)), compiled)


@cases_where(lambda case: case.differentiable and case.name in IMPLEMENTED)
def test_kernels_refuse_derivatives_that_they_lack(case, kernel_backend, device):
    arguments = prepare(case, example(case, device, (1,)))
    if not case.second_derivative:
        total = tensors_in(case.op(**arguments))[0].sum()
        with pytest.raises(RuntimeError, match="create_graph=True needs"):
            torch.autograd.grad(total, leaves(case, arguments)[0], create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
        case.op(**arguments)


@cases_where(lambda case: case.differentiable and case.name in IMPLEMENTED)
def test_fake_tensors_never_reach_a_kernel(case, kernel_backend, device):
    arguments = example(case, device, (1,))
    with FakeTensorMode() as mode:
        faked = tensors_in(case.op(**map_tensors(mode.from_tensor, arguments)))
    assert [each.shape for each in faked] == [each.shape for each in tensors_in(case.definition(**arguments))]


@kernel_cases
def test_custom_ops_pass_opcheck(case, kernel_backend, device):
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "nnkit":
                calls[op] = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            return op(*args, **kwargs or {})

    with Recorder():
        run(case, case.op, example(case, device))
    assert calls
    for op, arguments in calls.items():
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
@every_case
def test_a_cuda_graph_replays_forward_and_backward(case, backend, device):
    case = replace(case, steady=None)
    original = example(case, device)
    expected = run(case, case.op, original)
    incoming = upstream([output for output in tensors_in(case.op(**prepare(case, original))) if output.requires_grad])
    arguments, graph = prepare(case, original), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = tensors_in(case.op(**arguments))
        tracked = [output for output in outputs if output.requires_grad]
        grads = torch.autograd.grad(tracked, leaves(case, arguments), incoming) if tracked else ()
    graph.replay()
    assert_same_bits([*outputs, *(arguments[name] for name in case.mutates), *grads], expected.tensors)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@kernel_cases
def test_launches_on_the_tensors_device(case, kernel_backend):
    with torch.cuda.device(0):
        assert_matches_definition(case, example(case, "cuda:1"))
