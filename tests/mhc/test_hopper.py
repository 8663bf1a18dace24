"""The kernels whose programs exchange sums through a board. On other GPUs the same tests run the plain kernels."""

from unittest import mock

import pytest
import torch

from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("case", [CASES["mhc_block"], CASES["mhc_head"]], ids=["block", "head"]),
]

# Several times round each program's ring, and a last tile that is not full.
MANY = 3001


def inputs(case, tokens, device, width=4096):
    return case.inputs(Maker((tokens,), torch.bfloat16, device), streams=4, width=width)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(("tokens", "width"), [(0, 4096), (1, 4096), (MANY, 4096), (MANY, 1536), (777, 8192)])
def test_values_and_gradients(case, tokens, width, triton_backend, device):
    assert_matches_definition(case, inputs(case, tokens, device, width))


def test_few_tokens_and_inference_have_the_bits_of_a_large_training_batch(case, triton_backend, device):
    arguments = inputs(case, MANY, device)
    expected = run(case, case.op, arguments).tensors[0]
    with torch.no_grad():
        for tokens in (1, 33, 700, MANY):
            assert_same_bits(case.op(**arguments | {"x": arguments["x"][-tokens:]}), expected[-tokens:])


def test_a_nan_with_all_bits_set_stays_in_its_token(case, triton_backend, device):
    """Those are the bits of a blank. The sums that it spoils must not make a program wait for ever."""
    arguments = inputs(case, MANY, device)
    clean = run(case, case.op, arguments).tensors
    arguments["x"][1000].view(torch.int16).fill_(-1)
    others = torch.arange(MANY, device=device) != 1000
    # The output, and the gradient of x.
    for spoilt, expected in zip(run(case, case.op, arguments).tensors[:2], clean, strict=False):
        assert spoilt[1000].isnan().all()
        assert_same_bits(spoilt[others], expected[others])


def test_a_rank_among_others_launches_nothing_cooperatively(case, triton_backend, device, monkeypatch):
    """Not even by a plan that it recorded while it was alone."""
    arguments = inputs(case, MANY, device)
    for _ in range(3):
        run(case, case.op, arguments)
    monkeypatch.setattr("nnkit.kernels.triton.tiles.distributed", mock.Mock(get_world_size=lambda: 2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert_matches_definition(case, arguments)
    names = {event.name for event in profile.events()}
    assert {"_project", "_project_backward"} <= names and not any("on_hopper" in name for name in names)


def test_launches_on_several_streams_take_turns(case, triton_backend, device):
    arguments = inputs(case, MANY, device)
    expected, results = run(case, case.op, arguments).tensors, []
    torch.cuda.synchronize()
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            # Holds them back until all are queued.
            torch.cuda._sleep(2**24)
            results.append(run(case, case.op, arguments).tensors)
    torch.cuda.synchronize()
    assert_same_bits(results, [expected] * 4)


def test_a_graph_blanks_the_boards_at_each_replay(case, triton_backend, device):
    arguments, graph = inputs(case, MANY, device), torch.cuda.CUDAGraph()
    x = arguments["x"].requires_grad_()

    def step():
        out = case.op(**arguments)
        return out.detach(), *torch.autograd.grad(out, x, out.detach())

    step()
    with torch.cuda.graph(graph):
        outputs = step()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_same_bits(outputs, step())
