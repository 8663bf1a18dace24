"""MHCStack: the same results as its layers in sequence, the single-pass dataflow, and recomputation."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import nnkit
from nnkit import functional, ops
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, upstream
from tests.mhc.test_block import lively_block

WIDTH = 16


class Sublayer(nn.Linear):
    calls = 0

    def forward(self, x, shift=0.0, report=False):
        self.calls += 1
        y = super().forward(x).tanh() + shift
        return (y, y.sum(), "note") if report else y


def blocks(count, device, dtype=torch.float32):
    sublayers = [Sublayer(WIDTH, WIDTH, device=device, dtype=dtype) for _ in range(count)]
    return [lively_block(sublayer, WIDTH, device, sinkhorn_iters=3) for sublayer in sublayers]


def streams(device, dtype=torch.float32):
    return torch.randn(1, 3, 4, WIDTH, device=device, dtype=dtype, requires_grad=True)


def narrowest(backend, device):
    return torch.float32 if (backend, device.type) == ("tilelang", "cpu") else torch.bfloat16


def with_gradients(outputs, x, module):
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return outputs + list(torch.autograd.grad(outputs, [x, *module.parameters()], upstream(outputs)))


def assert_agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.tilelang
def test_equals_the_layers_in_sequence(backend, device):
    layers = blocks(5, device)
    layers[4].norm_eps = 0.5
    layers.insert(2, nnkit.Engram(WIDTH, 31, heads=1, row_width=4, device=device))
    kwargs = [{"shift": 1.0}, None, {"rows": torch.randint(31, (1, 3, 2), device=device)}, {"report": True}, {}, None]
    stack, x = nnkit.MHCStack(layers), streams(device)
    out, extras = stack(x, kwargs, return_extras=True)

    expected = x
    for layer, own in zip(layers, kwargs, strict=True):
        expected = layer(expected, **own or {})
        if isinstance(expected, tuple):
            expected, total, _ = expected
    assert [len(extra) for extra in extras] == [0, 0, 0, 2, 0, 0] and extras[3][1] == "note"
    assert_agree(with_gradients((out, extras[3][0]), x, stack), with_gradients((expected, total), x, stack))


def single_pass_by_the_formula(layers, x):
    carried = torch.zeros_like(x[..., 0])
    carried[..., 0] = 1
    for layer in layers:
        if isinstance(layer, nnkit.MHCBlock):
            pre, post, comb = functional.mhc_coefficients(x, layer.fn, layer.scale, layer.base, layer.sinkhorn_iters)
            y = layer.sublayer((carried.unsqueeze(-1) * x).sum(-2))
            x, carried = post.unsqueeze(-1) * y.unsqueeze(-2) + comb.mT @ x, pre
        else:
            x = layer(x)
    return x, carried


@pytest.mark.tilelang
def test_single_pass_follows_the_formula_whole_and_in_pieces(backend, device):
    layers, x = blocks(4, device), streams(device)
    layers.insert(3, nn.Softsign())
    stack = nnkit.MHCStack(layers, single_pass=True)
    expected = with_gradients(single_pass_by_the_formula(layers, x), x, stack)
    assert_agree(with_gradients(stack(x), x, stack), expected)
    halfway, pre = nnkit.MHCStack(layers[:2], single_pass=True)(x)
    assert_agree(with_gradients(nnkit.MHCStack(layers[2:], single_pass=True)(halfway, pre=pre), x, stack), expected)


@pytest.mark.parametrize("single_pass", [False, True])
def test_wrapped_and_hooked_blocks_are_called_as_modules(single_pass, backend, device):
    class Subclass(nnkit.MHCBlock):
        def forward(self, *args, **kwargs):
            called.append("subclass")
            return super().forward(*args, **kwargs)

    layers, x, called = blocks(3, device), streams(device), []
    plain, kwargs = nnkit.MHCStack(layers, single_pass=single_pass), [{"shift": 1.0}] * 3
    expected = with_gradients(plain(x, kwargs), x, plain)
    layers[1].register_forward_hook(lambda *_: called.append("hook"))
    layers[2].__class__ = Subclass
    stack = nnkit.MHCStack([checkpoint_wrapper(layers[0]), *layers[1:]], single_pass=single_pass)
    assert_agree(with_gradients(stack(x, kwargs), x, plain), expected)
    assert called == ["hook", "subclass"] and [layer.sublayer.calls for layer in layers] == [3, 2, 2]


def test_a_block_with_its_own_call_is_called():
    class Counting(nnkit.MHCBlock):
        def __call__(self, *args, **kwargs):
            calls.append(self)
            return super().__call__(*args, **kwargs)

    block, calls = Counting(nn.Tanh(), WIDTH), []
    nnkit.MHCStack([block])(streams("cpu"))
    assert calls == [block]


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("recompute", [2, "auto", 9])
@pytest.mark.tilelang
def test_recompute_changes_no_gradient_and_reruns_no_sublayer(single_pass, recompute, backend, device):
    dtype = torch.float32 if backend == "eager" else narrowest(backend, device)
    stack, x = nnkit.MHCStack(blocks(4, device, dtype), single_pass=single_pass), streams(device, dtype)
    expected = with_gradients(stack(x), x, stack)
    stack.recompute = recompute
    (assert_agree if backend == "eager" else assert_same_bits)(with_gradients(stack(x), x, stack), expected)
    assert [layer.sublayer.calls for layer in stack.layers] == [2] * 4


@pytest.mark.tilelang
def test_recompute_under_checkpointing_and_with_a_loss_from_the_middle(backend, device):
    stack, x = nnkit.MHCStack(blocks(4, device)), streams(device)

    def gradients(run):
        out, extras = run(x, [None, None, {"report": True}, None], return_extras=True)
        losses = (extras[2][0], out.sin().sum(), extras[2][0])
        return [torch.autograd.grad(loss, x, retain_graph=True) for loss in losses]

    expected = gradients(stack)
    stack.recompute = 4
    assert_agree(gradients(stack), expected)
    assert_agree(gradients(lambda *args, **kwargs: checkpoint(stack, *args, use_reentrant=False, **kwargs)), expected)


def live_bytes(compute):
    """The bytes of the storages that `compute` creates and its result keeps alive."""
    from torch.multiprocessing.reductions import StorageWeakRef

    storages = {}

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view and not op._schema.is_mutable:
                storages[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            return result

    with Watcher():
        result = compute()
    gc.collect()
    assert result.requires_grad
    return sum(size for storage, size in storages.items() if not storage.expired())


@pytest.mark.tilelang
def test_rebuilt_streams_do_not_outlive_backward(backend, device, visible_allocations):
    layers = [nnkit.MHCBlock(nn.Identity(), 64, sinkhorn_iters=1, device=device) for _ in range(5)]
    stack, x = nnkit.MHCStack(layers, recompute=5).requires_grad_(False), torch.randn(4, 4, 64, device=device)
    layers[-1].scale.requires_grad_()

    def loss_after_backward():
        loss = stack(x).sum()
        loss.backward()
        return loss

    assert live_bytes(loss_after_backward) < x.nbytes


def test_auto_recompute_halves_what_32_blocks_hold(backend, device, visible_allocations):
    layers = [nnkit.MHCBlock(nn.Identity(), 256, sinkhorn_iters=1, device=device) for _ in range(32)]
    x = torch.randn(2, 4, 256, device=device, requires_grad=True)
    plain, auto = (live_bytes(lambda: nnkit.MHCStack(layers, recompute=each)(x)) for each in (None, "auto"))  # noqa: B023
    assert 0 < auto <= plain / 2


@pytest.mark.parametrize(("layers", "posts"), [(1, 1), (3, 2), (3, 3), (10, 9), (10, 10), (13, 12), (14, 14)])
@pytest.mark.parametrize(
    ("tokens", "widths"), [(3, [40]), pytest.param(8192, [2560, 4096, 7168, 8192], marks=pytest.mark.large)]
)
@pytest.mark.tilelang
def test_multilayer_recompute_has_the_bits_of_the_ops_in_turn(layers, posts, tokens, widths, kernel_backend, device):
    case, dtype = CASES["mhc_multilayer_recompute"], narrowest(kernel_backend, device)
    for width in widths if layers <= 10 else widths[:1]:
        arguments = case.inputs(Maker((tokens,), dtype, device), 4, width, layers, posts == layers)
        inputs, residuals = case.op(**arguments)
        x, pres, ys, post_mixes, combs = arguments.values()
        assert (len(inputs), len(residuals)) == (layers, posts)
        for layer in range(layers):
            assert torch.equal(inputs[layer], ops.mhc_pre_apply_mix(x, pres[layer]))
            if layer < posts:
                x = ops.mhc_post(ys[layer], x, post_mixes[layer], combs[layer])
                assert torch.equal(residuals[layer], x)


@pytest.mark.parametrize("width", [72, pytest.param(4096, marks=pytest.mark.gpu)])
def test_the_v4_dataflow_in_bfloat16(width, triton_backend, device):
    case = CASES["mhc_stack"]
    assert_matches_definition(case, case.inputs(Maker((width // 7,), torch.bfloat16, device), 4, width))


@pytest.mark.gpu
@pytest.mark.parametrize("single_pass", [False, True])
@torch.no_grad()
def test_decoding_under_a_cuda_graph_has_the_bits_of_a_large_batch(single_pass, triton_backend, device):
    stack = nnkit.MHCStack([lively_block(nn.Tanh(), 4096, device) for _ in range(3)], single_pass=single_pass)
    x = torch.randn(4096, 4, 4096, device=device, dtype=torch.bfloat16)
    expected = stack(x) if single_pass else (stack(x),)
    for tokens in (1, 32, 128):
        static, graph = torch.zeros_like(x[:tokens]), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = stack(static)
        static.copy_(x[-tokens:])
        graph.replay()
        assert_same_bits(outputs, [each[-tokens:] for each in expected])


@pytest.mark.parametrize("settings", [{}, {"single_pass": True}, {"recompute": "auto"}, {"recompute": 2}], ids=str)
def test_compiles_with_arguments_extras_and_other_layers(settings, backend, device):
    layers = [lively_block(nn.Softsign(), WIDTH, device, sinkhorn_iters=2) for _ in range(3)]
    stack, x = nnkit.MHCStack([*layers[:2], nn.Tanh(), layers[2]], **settings), streams(device)
    torch.compiler.reset()
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    assert_agree(*(with_gradients(each(x, [{}] * 4, return_extras=True)[:-1], x, stack) for each in (compiled, stack)))


def test_inductor_never_spells_out_a_chain_of_kernels(triton_backend, device, monkeypatch):
    """That text is exponential in the depth, and torch 2.11 would never finish it for ten layers."""
    from torch._inductor import ir, lowering

    # It is worded on first meeting an op, which another test may have compiled.
    for op in [op for op in lowering.lowerings if getattr(op, "namespace", None) == "nnkit"]:
        monkeypatch.delitem(lowering.lowerings, op)
    monkeypatch.setattr(ir.ExternKernel, "__str__", lambda self: pytest.fail("a kernel's history was spelt out"))
    stack, x = nnkit.MHCStack(lively_block(nn.Identity(), WIDTH, device) for _ in range(2)), streams(device)
    torch.compiler.reset()
    with torch.no_grad(), torch.compiler.config.patch(force_disable_caches=True):
        assert_same_bits(torch.compile(stack, fullgraph=True)(x), stack(x))


def test_mistakes_are_refused_before_a_layer_runs():
    layers, x = blocks(2, "cpu"), streams("cpu")
    stack, pair = nnkit.MHCStack(layers), nn.Sequential(*copy.deepcopy(layers))
    for mistake, message in [
        (lambda: stack(x, [None]), "layer_kwargs: expected a length of 2, got 1"),
        (lambda: stack(x, [None, 3]), r"layer_kwargs\[1\]: expected a dict or None, got int"),
        (lambda: stack(x, pre=x[..., 0]), "only a single_pass stack"),
        (lambda: nnkit.MHCStack([layers[0], nnkit.MHCBlock(nn.Tanh(), 5)])(x), r"expected shape \[..., 4, 5\]"),
        (lambda: nnkit.MHCStack([layers[0], pair], single_pass=True)(x), r"layers\[1\]: expected at most one MHCBlock"),
        (lambda: nnkit.MHCStack([layers[0], pair[:1]], single_pass=True), r"layers\[1\]: expected a wrapper that"),
        (lambda: nnkit.MHCStack([layers[0], nn.Tanh(), *blocks(1, "meta")])(x), "x: expected a tensor on meta"),
        (lambda: nnkit.MHCStack(layers[0]), "layers: expected an iterable of modules, got MHCBlock"),
        (lambda: nnkit.MHCStack([torch.tanh]), r"layers\[0\]: expected an nn.Module"),
        (lambda: nnkit.MHCStack(layers, recompute=0), "recompute: expected at least 1"),
        (lambda: nnkit.MHCStack(layers, recompute=True), "recompute: expected an int"),
        (lambda: nnkit.MHCStack(layers, recompute="all"), "recompute: expected one of 'auto'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    assert layers[0].sublayer.calls == 0


def test_amax_gain_is_that_of_the_product_of_the_combs(backend, device):
    layers, x = blocks(3, device), streams(device)
    for layer in layers:
        # One round leaves the row sums loose, so the two gains differ.
        layer.sinkhorn_iters = 1
    model = nn.Sequential(nnkit.MHCStack(layers[:2]), nn.Dropout(), layers[2])
    layers[0].eval()
    gain = nnkit.amax_gain(torch.compile(model, backend="eager"), x)
    assert [layer.training for layer in layers] == [False, True, True] and not layers[0]._forward_pre_hooks

    product = torch.eye(4, device=device)
    for layer in layers:
        product = functional.mhc_coefficients(x, layer.fn, layer.scale, layer.base, 1)[2].mT @ product
        x = layer(x)
    assert gain.forward == pytest.approx(1, abs=1e-4) and gain.backward > 1.02
    assert gain == pytest.approx([product.sum(dim).amax(-1).mean().item() for dim in (-1, -2)], rel=1e-5)
    with pytest.raises(ValueError, match="expected it to run an MHCBlock"):
        nnkit.amax_gain(nn.Tanh(), x)


def test_amax_gain_undoes_what_evaluation_mode_did():
    class Merging(nn.Tanh):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(nnkit.MHCBlock(Merging(), WIDTH), Merging()).train()
    model[1].eval()
    nnkit.amax_gain(model, streams("cpu"))
    assert [(each.training, each.merged) for each in (model[0].sublayer, model[1])] == [(True, False), (False, True)]


def test_fsdp_keeps_the_mhc_parameters_float32(tmp_path, backend, device):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers, x = blocks(2, device), streams(device, torch.bfloat16)
    stack = nnkit.MHCStack(layers, recompute=2)
    reference = copy.deepcopy(stack).to(torch.bfloat16)
    expected = with_gradients(reference(x), x, reference)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if x.is_cuda else "gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh(device.type, (1,))
        for layer in layers:
            fully_shard(layer.sublayer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        fully_shard(stack, mesh=mesh, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
        out = stack(x)
        out.backward(*upstream([out]))
        assert_same_bits([out, x.grad, layers[0].fn.grad.to_local()], expected[:3])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wide_stack_takes_a_sublayers_output_in_another_dtype(dtype, triton_backend, device):
    layers = [lively_block(nn.Tanh(), 4096, device) for _ in range(2)]
    for layer in layers:
        layer.sublayer.register_forward_hook(lambda _module, _inputs, y: y.to(dtype))
    x = torch.randn(1201, 4, 4096, device=device, dtype=torch.bfloat16, requires_grad=True)
    actual, expected = (with_gradients(each(x), x, each) for each in (nnkit.MHCStack(layers), nn.Sequential(*layers)))
    for ours, theirs in zip(actual[:2], expected[:2], strict=True):
        assert (ours.float() - theirs.float()).norm() < 2**-7 * theirs.float().norm()


@pytest.mark.gpu
def test_a_large_batch_is_updated_as_by_single_blocks_and_recomputed_to_the_same_bits(triton_backend, device):
    layers = [lively_block(nn.Tanh(), 4096, device) for _ in range(3)]
    x = torch.randn(1201, 4, 4096, device=device, dtype=torch.bfloat16, requires_grad=True)
    kept, rebuilt = (nnkit.MHCStack(layers, recompute=each) for each in (None, 3))
    expected = with_gradients(kept(x), x, kept)
    assert_same_bits(with_gradients(rebuilt(x), x, rebuilt), expected)
    torch.testing.assert_close(expected[0], nn.Sequential(*layers)(x), rtol=2**-6, atol=2**-5)
