"""The experts' kernels: loads, edges, and what they read, write and keep."""

import math
import weakref
from dataclasses import replace

import pytest
import torch

import nnkit
from tests.cases import CASES
from tests.cases.case import Maker
from tests.cases.moe import MODELS
from tests.harness import (
    DTYPES,
    FLOAT32_FLOOR,
    TF32_FLOOR,
    assert_as_accurate,
    assert_matches_definition,
    assert_same_bits,
    dissimilarity,
    in_float64,
    leaves,
    prepare,
    run,
)

pytest.importorskip("triton")

from nnkit.kernels.triton.moe import experts as launchers
from nnkit.kernels.triton.moe import experts_sort, experts_tiles

pytestmark = pytest.mark.usefixtures("triton_backend", "poisoned_allocations")

CASE = CASES["moe_experts"]
EXPERTS = 3
both_paths = pytest.mark.parametrize("tokens", [3, 66])


def inputs(indices, device, dtype=torch.bfloat16, width=40, expert_size=24, experts=EXPERTS, limit=1.5):
    indices = torch.as_tensor(indices, device=device)
    make = Maker(indices.shape[:-1], dtype, device)
    return CASE.inputs(make, width, expert_size, experts, indices.shape[-1], limit) | {"indices": indices}


def repeated(rows, tokens):
    return [rows[token % len(rows)] for token in range(tokens)]


@pytest.mark.parametrize(("tokens", "experts", "rows"), [(1, 1, 128), (300, 5, 16), (140, 70, 1)])
def test_the_sort(tokens, experts, rows, device):
    indices, weights = torch.randint(-1, experts + 1, (tokens, 2), device=device), torch.rand(tokens, 2, device=device)
    check_sort(indices, weights, experts, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [1, 1024, 1500])
def test_the_sort_of_many_slots(experts, device):
    indices = (torch.rand(70_000, 3, device=device) ** 4 * (experts + 2)).int() - 1
    check_sort(indices, torch.rand(indices.shape, device=device), experts, 128)


def check_sort(indices, weights, experts, rows):
    plan = experts_sort.sort_slots(indices, weights, experts, rows)
    routed = ((indices >= 0) & (indices < experts)).flatten()
    order = indices.flatten().where(routed, experts).argsort(stable=True)[: routed.sum()]
    assert plan.places.flatten()[order].tolist() == list(range(len(order)))
    assert (plan.places.flatten()[~routed] == -1).all()
    assert torch.equal(plan.owners[: len(order)], order // indices.shape[1])
    assert torch.equal(plan.row_weights[: len(order)], weights.flatten()[order])

    loads = indices.flatten()[routed].bincount(minlength=experts)
    spans = torch.stack([torch.arange(experts).to(loads), loads.cumsum(0) - loads, loads], 1).tolist()
    assert plan.experts.tolist() == sorted(spans, key=lambda span: -span[2])
    tiles = [[e, first + at, min(count - at, rows)] for e, first, count in spans for at in range(0, count, rows)]
    assert plan.tiles[: plan.tile_count.item()].tolist() == tiles
    assert not plan.tiles[len(tiles) :].any()


LOADS = {
    "groups of 3, 0 and 5": [[0]] * 3 + [[2]] * 5,
    "one expert takes all of few": [[1, 1]] * 17,
    "one expert takes all of many": [[1, 1]] * 128,
    "the last of the few": repeated([[0], [2], [-1], [2]], 64),
    "the first of the many": repeated([[0], [2], [-1], [2]], 65),
    "skipped slots of few": [[1, -1], [EXPERTS, 1], [-(2**32), 2**32]],
    "skipped slots of many": repeated([[1, -1], [EXPERTS, 1], [-(2**32), 2**32]], 66),
    "nothing routed": [[-1, EXPERTS]] * 65,
    "more choices than the few take": [repeated([0, 2, -1], 17)] * 2,
}


@pytest.mark.parametrize("load", LOADS)
def test_loads(load, device):
    arguments = inputs(LOADS[load], device)
    _, grad_gate_up, grad_down, grad_weights = assert_matches_definition(CASE, arguments).grads
    indices = arguments["indices"]
    empty = [expert for expert in range(EXPERTS) if expert not in indices]
    assert not grad_gate_up[empty].any() and not grad_down[empty].any()
    assert not grad_weights[(indices < 0) | (indices >= EXPERTS)].any()


def test_persistent_products_with_nothing_routed(device):
    result = run(CASE, CASE.op, inputs(LOADS["nothing routed"], device, width=72, expert_size=72, experts=EXPERTS))
    assert not any(tensor.any() for tensor in result.tensors)


def test_a_lone_expert_may_have_any_stride(device):
    def lone(tensor):
        return tensor[0].unsqueeze(-1).clone().permute(2, 0, 1) if tensor.ndim == 3 else tensor.clone()

    assert_matches_definition(CASE, inputs([[0]] * 65, device, experts=1), copy=lone)


@both_paths
def test_index_and_weight_dtypes(tokens, device):
    arguments = inputs(torch.tensor(repeated([[0, -1], [2, 0]], tokens), dtype=torch.int32), device)
    assert_matches_definition(CASE, arguments | {"weights": arguments["weights"].bfloat16()})


@pytest.mark.parametrize("settings", [{}, {"tma": False, "persistent": False}], ids=["as tuned", "pointers"])
def test_several_tiles_each_way(settings, device, monkeypatch):
    tiles = experts_tiles.many_token_tiles(264, 136, torch.bfloat16, device)
    tiles = experts_tiles.Tiles(*(tile._replace(**settings) for tile in tiles))
    monkeypatch.setattr(launchers, "many_token_tiles", lambda *_: tiles)
    # Expert 1 is empty. A GPU gets more tiles than it has multiprocessors.
    indices, experts = (repeated([[0, 0], [0, -1]], 99), 2) if device.type == "cpu" else ([[0, 2], [2, -1]] * 9001, 3)
    assert_matches_definition(CASE, inputs(indices, device, width=264, expert_size=136, experts=experts))


@both_paths
def test_what_is_not_routed_is_harmless(tokens, device):
    arguments = inputs(repeated([[0, 2], [-1, -1], [2, EXPERTS]], tokens), device)
    expected = run(CASE, CASE.op, arguments)
    for name in ("x", "gate_up_proj", "down_proj"):
        arguments[name][1] = math.nan
    arguments["weights"][1], arguments["weights"][2, 1] = math.nan, math.nan
    assert_same_bits(run(CASE, CASE.op, arguments).tensors, expected.tensors)


@both_paths
def test_a_nan_stays_with_its_token_and_its_expert(tokens, device):
    arguments = inputs(repeated([[0], [1], [2]], tokens), device)
    arguments["x"][1, 5] = math.nan
    out, grad_x, grad_gate_up, grad_down, _ = run(CASE, CASE.op, arguments).tensors
    assert out[1].isnan().all()
    for tensor in (out, grad_x, grad_gate_up, grad_down):
        assert tensor[0].isfinite().all() and tensor[2:].isfinite().all()


@both_paths
@pytest.mark.parametrize(("width", "expert_size"), [(72, 24), (9, 5)])
def test_nothing_is_written_past_a_tensor(tokens, width, expert_size, device, monkeypatch):
    arguments = inputs(repeated([[0, 1], [1, 1]], tokens), device, width=width, expert_size=expert_size, experts=2)
    guard, buffers = 4096, []

    def guarded(self, *shape, dtype=None, device=None):
        shape, dtype = torch.Size(shape[0] if isinstance(shape[0], tuple) else shape), dtype or self.dtype
        buffers.append(torch.full((2 * guard + shape.numel(),), 77, dtype=dtype, device=self.device))
        return buffers[-1][guard:-guard].view(shape).detach()

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", guarded)
        run(CASE, CASE.op, arguments)
    assert buffers and all((buffer[:guard] == 77).all() and (buffer[-guard:] == 77).all() for buffer in buffers)


@pytest.mark.parametrize(
    ("tracked", "products"),
    [
        ("x", ["hidden_backward", "linear_product"]),
        ("gate_up_proj", ["hidden_backward", "outer_product"]),
        ("down_proj", ["hidden_backward", "outer_product"]),
        ("weights", ["hidden_backward"]),
    ],
)
def test_frozen_inputs_skip_their_products(tracked, products, device, monkeypatch):
    calls = []
    for name in ("hidden_backward", "linear_product", "outer_product"):

        def recorded(*arguments, name=name, launch=getattr(launchers, name), **settings):  # noqa: B008
            calls.append(name)
            return launch(*arguments, **settings)

        monkeypatch.setattr(launchers, name, recorded)
    assert_matches_definition(
        replace(CASE, differentiable=(tracked,)), inputs([[0, 1], [1, -1]] * 4, device, experts=2)
    )
    assert calls == ["linear_product", *products]


def test_backward_holds_no_rows_beside_the_largest_gradient(device, monkeypatch):
    arguments = inputs([[0, 2]] * 65, device)
    made, beside, new_empty = [], [], torch.Tensor.new_empty

    def recorded(self, *shape, **settings):
        tensor = new_empty(self, *shape, **settings)
        if tensor.shape == arguments["gate_up_proj"].shape:
            beside.extend(list(each.shape) for alive in made if (each := alive()) is not None and each.ndim == 2)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", recorded)
    run(CASE, CASE.op, arguments)
    # The gate and up values, and their gradient.
    assert [shape for shape in beside if shape[0] == 130] == [[130, 48]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
def test_later_work_follows_both_kernels_that_run_side_by_side(graphed, device):
    """One expert's long sums keep down_proj's gradient in work well after x's is done."""
    arguments = prepare(CASE, inputs([[0, 0]] * 100_000, device, width=264, expert_size=136, limit=None))
    grad = torch.randn_like(arguments["x"])
    arguments["gate_up_proj"].requires_grad_(False)

    def step():
        grad_x, grad_down = torch.autograd.grad(CASE.op(**arguments), (arguments["x"], arguments["down_proj"]), grad)
        return grad_down.clone(), grad_x.clone(), grad_down, grad_x

    results = step()
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step()
        graph.replay()
    assert_same_bits(results[:2], results[2:])
    assert all(result.isfinite().all() for result in results)


@both_paths
def test_float32_matrices_under_autocast(tokens, device):
    arguments = inputs(repeated([[0, 2], [2, -1]], tokens), device, torch.float32)
    autocast = torch.autocast(device.type, torch.bfloat16)
    actual, eager = (run(CASE, autocast(function), arguments) for function in (CASE.op, CASE.definition))
    assert_as_accurate(actual.tensors, eager.tensors, run(CASE, CASE.definition, in_float64(arguments)).tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_backward_keeps_only_the_inputs_and_the_gate_and_up_values(dtype, device):
    arguments, saved = prepare(CASE, inputs([[0, 2]] * 65, device, dtype)), []
    arguments["x"] = arguments["x"].bfloat16()
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        torch.autocast(device.type, torch.bfloat16),
    ):
        CASE.op(**arguments)
    given = {tensor.data_ptr() for tensor in arguments.values() if isinstance(tensor, torch.Tensor)}
    assert [tensor.untyped_storage().nbytes() for tensor in saved if tensor.data_ptr() not in given] == [130 * 48 * 2]


def test_one_compiled_graph_serves_both_paths(device):
    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **arguments: CASE.op(**arguments), fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (7, 67):
            assert_matches_definition(CASE, inputs(repeated([[0, 1], [1, 1]], tokens), device), compiled)


@pytest.mark.parametrize(("tokens", "size", "message"), [(2**29 + 1, 1, "indices"), (1, 2**27, "elements")])
def test_sizes_past_the_limits_are_declined(tokens, size, message, device):
    one = torch.ones((), device=device)
    matrices = one.expand(1, 2 * size, 8), one.expand(1, 8, size)
    with pytest.raises(ValueError, match=rf"take up to \d+ {message}"):
        CASE.op(one.expand(tokens, 8), *matrices, one.long().expand(tokens, 1), one.expand(tokens, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 300])
def test_float32_follows_the_matmul_precision(tokens, device, monkeypatch):
    arguments = inputs(torch.randint(EXPERTS, (tokens, 2)), device, torch.float32, 512, 256, limit=None)
    truth, errors = CASE.definition(**in_float64(arguments)), {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = ((CASE.op(**arguments) - truth).norm() / truth.norm()).item()
    # Gate, up and the second product each cut two operands.
    assert errors["ieee"] < FLOAT32_FLOOR and errors["tf32"] < 3 * TF32_FLOOR
    assert errors["tf32"] > FLOAT32_FLOOR or torch.version.hip


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 300])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cuda_graph_follows_new_routing(tokens, dtype, device):
    arguments = prepare(CASE, CASE.inputs(Maker((tokens,), dtype, device), **CASE.example))
    grad = torch.randn_like(arguments["x"])

    def step():
        out = CASE.op(**arguments)
        return out.detach(), *torch.autograd.grad(out, leaves(CASE, arguments), grad)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    arguments["indices"].random_(-1, 3)
    graph.replay()
    assert_same_bits(captured, step())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 700])
def test_more_than_1024_experts(tokens, device):
    assert_matches_definition(CASE, CASE.inputs(Maker((tokens,), torch.bfloat16, device), 72, 24, 1100, 16))


@pytest.mark.large
@pytest.mark.parametrize(("tokens", "load"), [(1, "uniform"), (64, "skewed"), (16384, "skewed")])
@pytest.mark.parametrize("sizes", MODELS, ids=lambda sizes: str(sizes["width"]))
def test_the_benchmarked_sizes(sizes, tokens, load, device):
    arguments = CASE.inputs(Maker((tokens,), torch.bfloat16, device), **sizes, load=load)
    actual = run(CASE, CASE.op, arguments, copy=torch.detach).tensors
    assert all(map(torch.equal, run(CASE, CASE.op, arguments, copy=torch.detach).tensors, actual))
    for ours, eager in zip(actual, run(CASE, CASE.definition, arguments, copy=torch.detach).tensors, strict=True):
        assert_within_rounding(ours, eager)


def assert_within_rounding(actual, expected):
    """At most four bfloat16 roundings a side, each within 2⁻⁸ and independent: half of 8·(2⁻⁸)²/3."""
    assert dissimilarity(actual, expected) < 4 * 2.0**-16 / 3


@pytest.mark.large
@pytest.mark.parametrize(
    ("tokens", "width", "expert_size", "experts"),
    [(270_000, 1024, 512, 4), (270_000, 1025, 513, 4), (64, 4096, 2048, 264), (200, 4096, 2048, 264)],
    ids=["rows", "odd rows", "matrices of few tokens", "matrices"],
)
def test_more_than_2_to_the_31_elements(tokens, width, expert_size, experts, device):
    """The last tokens visit the last two experts, so they have the last rows. Only they have a loss."""
    tail, indices = 32, torch.randint(experts - 2, (tokens, 8))
    indices[-tail:] = torch.randint(experts - 2, experts, (tail, 8))
    arguments = inputs(indices, device, width=width, expert_size=expert_size, experts=experts, limit=None)
    assert max(indices.numel() * min(width, 2 * expert_size), arguments["down_proj"].numel()) > 2**31

    def last(name, tensor):
        return tensor[-tail:] if name in CASE.per_token else tensor[-2:]

    alone = {name: last(name, value) for name, value in arguments.items() if name != "limit"}
    expected = run(CASE, CASE.definition, alone | {"indices": alone["indices"] - (experts - 2)})
    actual = run(CASE, lambda **given: nnkit.ops.moe_experts(**given)[-tail:], arguments, copy=torch.detach)
    for name, ours, eager in zip(("x", *CASE.differentiable), actual.tensors, expected.tensors, strict=True):
        assert_within_rounding(last(name, ours), eager)
