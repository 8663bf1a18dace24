import pytest
import torch
from torch.nn import functional as F

import nnkit
from nnkit import Engram

STREAMS, WIDTH, ROWS, COLUMNS = 2, 16, 40, 4


@pytest.fixture(autouse=True)
def _eager_gate():
    # Most of these tests are in float64, which the gate's kernels decline.
    with nnkit.use_backend("eager"):
        yield


def new_layer(device, dtype=torch.float64, **settings):
    return Engram(WIDTH, ROWS, heads=2, row_width=3, streams=STREAMS, device=device, dtype=dtype, **settings)


def trained_layer(device, dtype=torch.float64, **settings):
    layer = new_layer(device, dtype, **settings)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return layer


def inputs(device, *tokens, dtype=torch.float64):
    x = torch.randn(*tokens, STREAMS, WIDTH, device=device, dtype=dtype)
    return x, torch.randint(ROWS, (*tokens, COLUMNS), device=device, dtype=torch.int32)


def from_torch_layers(layer, x, rows):
    kv = F.linear(F.embedding(rows, layer.embed.weight).flatten(-2), layer.wkv.weight)
    keys, value = kv[..., :-WIDTH].unflatten(-1, (STREAMS, WIDTH)), kv[..., None, -WIDTH:]
    query = F.rms_norm(x, (WIDTH,), eps=1e-20) * layer.gate.weight_hidden
    z = (query * F.rms_norm(keys, (WIDTH,), eps=1e-20) * layer.gate.weight_embed).sum(-1, keepdim=True) / WIDTH**0.5
    w = (z.sign() * z.abs().sqrt()).sigmoid() * value
    if layer.conv is None:
        return x + w
    channels = (F.rms_norm(w, (WIDTH,), eps=1e-5) * layer.conv.norm_weight).flatten(-2).mT
    mixed = F.conv1d(F.pad(channels, (9, 0)), layer.conv.weight.view(-1, 1, 4), dilation=3, groups=STREAMS * WIDTH)
    return x + w + F.silu(mixed.mT).reshape(x.shape)


def with_gradients(y, x, layer):
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)


@pytest.mark.parametrize("conv", [False, True])
def test_matches_the_formula(device, conv):
    layer, (x, rows) = trained_layer(device, conv=conv), inputs(device, 2, 14)
    x.requires_grad_()
    expected = with_gradients(from_torch_layers(layer, x, rows), x, layer)
    torch.testing.assert_close(with_gradients(layer(x, rows), x, layer), expected)


def test_the_convolution_stops_at_documents(device):
    layer, (x, rows) = trained_layer(device, conv=True), inputs(device, 20)
    lengths = [7, 1, 12]
    documents = torch.tensor([5] * 7 + [0] + [5] * 12, device=device)
    apart = [layer(*document) for document in zip(x.split(lengths), rows.split(lengths), strict=True)]
    torch.testing.assert_close(layer(x, rows, document_ids=documents), torch.cat(apart))


@pytest.mark.parametrize("conv", [False, True])
def test_padding_passes_through_and_changes_nothing(device, conv):
    layer, (x, rows) = trained_layer(device, conv=conv), inputs(device, 16)
    mask = torch.tensor([False] * 4 + [True] * 8 + [False] * 4, device=device)
    y = layer(x, rows, mask=mask)
    assert torch.equal(y[~mask], x[~mask])
    torch.testing.assert_close(y[mask], layer(x[mask], rows[mask]))


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize("pieces", [[1] * 30, [4, 0, 13, 2, 11]])
def test_pieces_equal_one_pass(device, conv, pieces):
    layer, (x, rows) = trained_layer(device, conv=conv), inputs(device, 3, 30)
    mask = torch.rand(3, 30, device=device) < 0.9
    documents = (torch.rand(3, 30, device=device) < 0.1).cumsum(-1)
    cache = layer.new_cache(3)
    parts = [
        layer(part, r, mask=m, document_ids=d, cache=cache)
        for part, r, m, d in zip(*(tensor.split(pieces, 1) for tensor in (x, rows, mask, documents)), strict=True)
    ]
    torch.testing.assert_close(torch.cat(parts, 1), layer(x, rows, mask=mask, document_ids=documents))
    assert not cache.history.requires_grad


@pytest.mark.parametrize("conv", [False, True])
def test_identity_starts_as_x_and_can_learn(device, conv):
    layer, (x, rows) = new_layer(device, conv=conv, init="identity"), inputs(device, 5)
    for module in layer.modules():
        module.reset_parameters()
    assert torch.equal(layer(x, rows), x)
    for _ in range(2):
        layer(x, rows).square().sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert layer.embed.weight.grad.any() and layer.wkv.weight.grad.any(1).all()


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("sparse", [False, True])
def test_every_kind_of_table_gives_the_same_results(device, storage, sparse):
    plain, layer = trained_layer(device), new_layer(device, storage=storage, sparse=sparse)
    layer.load_state_dict(plain.state_dict())
    x, rows = inputs(device, 25)
    x.requires_grad_()
    results = with_gradients(layer(x, rows), x, layer)
    table_grad = results[2]
    assert table_grad.is_sparse == sparse
    assert table_grad.device == (device if storage == "device" else torch.device("cpu"))
    assert not sparse or table_grad._nnz() == rows.numel()
    torch.testing.assert_close(
        [r.to_dense().to(device) for r in results], list(with_gradients(plain(x, rows), x, plain))
    )


def test_gradients_repeat_bit_for_bit(device):
    layer, (x, rows) = trained_layer(device, torch.float32, conv=True), inputs(device, 4096, dtype=torch.float32)
    x.requires_grad_()
    torch.testing.assert_close(*(with_gradients(layer(x, rows), x, layer) for _ in range(2)), rtol=0, atol=0)


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize("tokens", [(0, 3), (3, 0)])
def test_no_tokens(device, conv, tokens):
    layer, (x, rows) = trained_layer(device, conv=conv), inputs(device, *tokens)
    y, *gradients = with_gradients(layer(x.requires_grad_(), rows), x, layer)
    assert y.shape == x.shape and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("conv", [False, True])
def test_autocast_rounds_only_the_projection(device, conv):
    layer, (x, rows) = trained_layer(device, torch.float32, conv=conv), inputs(device, 12, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x, rows)
    layer.wkv.bfloat16().register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    torch.testing.assert_close(y, layer(x, rows))


def hash_and_layer(device):
    hasher = nnkit.NgramHash(50, 2, heads=2, token_map=list(range(50)), device=device)
    layer = trained_layer(device, torch.float32, conv=True)

    def step(x, ids, hash_cache, layer_cache):
        context = {"mask": ids > 4, "document_ids": ids // 45}
        return layer(x, hasher(ids, cache=hash_cache, **context)[0], cache=layer_cache, **context)

    return step, layer, lambda: (hasher.new_cache(2), layer.new_cache(2))


def test_compiles_whole_with_its_caches(device):
    step, layer, new_caches = hash_and_layer(device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    caches, compiled_caches = new_caches(), new_caches()
    for length in (7, 33):
        x = inputs(device, 2, length, dtype=torch.float32)[0].requires_grad_()
        ids = torch.randint(50, (2, length), device=device)
        expected = with_gradients(step(x, ids, *caches), x, layer)
        actual = with_gradients(compiled(x, ids, *compiled_caches), x, layer)
        torch.testing.assert_close((actual, compiled_caches), (expected, caches), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_cuda_graph_carries_the_caches_forward(device):
    step, layer, new_caches = hash_and_layer(device)
    x = inputs(device, 2, 5, dtype=torch.float32)[0].requires_grad_()
    ids, upstream = torch.randint(50, (2, 5), device=device), torch.randn_like(x)

    def run(caches):
        y = step(x, ids, *caches)
        return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)

    caches, captured_caches, graph = new_caches(), new_caches(), torch.cuda.CUDAGraph()
    run(new_caches())
    with torch.cuda.graph(graph):
        captured = run(captured_caches)
    for _ in range(3):
        ids.random_(50)
        graph.replay()
        torch.testing.assert_close(captured, run(caches), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.ones(STREAMS, WIDTH)),
        ("rows", torch.zeros(1, 2, 3, COLUMNS, dtype=torch.int32)),
        ("mask", torch.ones(2, 3)),
        ("document_ids", torch.zeros(3, dtype=torch.int64)),
        ("cache", {}),
        ("cache", nnkit.NgramHash(50, 100).new_cache(2)),
    ],
)
def test_bad_inputs_are_refused(name, value):
    x, rows = inputs("cpu", 2, 3)
    with pytest.raises((ValueError, TypeError), match=f"^{name}"):
        new_layer("cpu", conv=True)(**{"x": x, "rows": rows, name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("num_rows", 2**31 + 1), ("storage", "disk"), ("init", "zero"), ("conv", 1), ("fp8", 1)]
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
        Engram(**{"hidden_size": 8, "num_rows": 10, name: value})


def test_a_cache_is_refused_under_checkpointing(device):
    layer = nnkit.Engram(8, 31, heads=1, row_width=4, conv=True, device=device)
    x, rows = torch.randn(1, 3, 4, 8, device=device), torch.randint(31, (1, 3, 2), device=device)
    out = torch.utils.checkpoint.checkpoint(layer, x, rows, cache=layer.new_cache(1), use_reentrant=False)
    with pytest.raises(ValueError, match="cache: expected None in checkpointed code"):
        out.sum().backward()
