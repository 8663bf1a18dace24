"""Engram's tables: dense and sparse gradients, FP8, very many rows, and host memory."""

import copy
import functools
import gc
import math
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nnkit
from nnkit import Engram
from nnkit.modules import _host_memory
from nnkit.ops.engram import fetch
from tests.harness import assert_same_bits
from tests.test_backend import run_python

ROWS = 40


def new_layer(device, dtype=torch.float32, num_rows=ROWS, row_width=32, **settings):
    return Engram(16, num_rows, heads=1, row_width=row_width, streams=2, device=device, dtype=dtype, **settings)


def inputs(device, tokens=9, dtype=torch.float32):
    x = torch.randn(tokens, 2, 16, device=device, dtype=dtype)
    return x, torch.randint(ROWS, (tokens, 2), device=device, dtype=torch.int32)


@pytest.mark.tilelang(narrow=True)
@pytest.mark.parametrize(
    ("lengths", "row_width"), [([300], 1), ([1, 14, 1, 16, 17, 15, 160, 1, 31], 3), ([16, 144], 3), ([5, 35], 264)]
)
def test_a_frequent_row_sums_its_gradient_in_float32(lengths, row_width, backend, device, poisoned_allocations):
    table = new_layer(device, torch.bfloat16, row_width=row_width).embed
    ids = torch.arange(len(lengths)).mul(3).repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
    # Small integers sum exactly in float32. A bfloat16 running sum would lose them past 256.
    upstream = torch.randint(8, (len(ids), row_width)).float()
    table(ids.to(device)).backward(upstream.to(device, torch.bfloat16))
    assert_same_bits(table.weight.grad.cpu(), torch.zeros(ROWS, row_width).index_add_(0, ids, upstream).bfloat16())


@pytest.mark.tilelang
@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sparse_gradients_accumulate(storage, dtype, backend, device):
    table = new_layer(device, dtype, sparse=True, storage=storage).embed
    ids, expected = torch.empty(12, dtype=torch.int64, device=device), torch.zeros(ROWS)
    for batch in range(3):
        # A loader may reuse its buffer while the gradient lives on.
        table(ids.random_(ROWS)).sum().backward()
        expected += ids.bincount(minlength=ROWS).cpu()
        assert table.weight.grad.is_sparse and (batch > 0 or table.weight.grad._nnz() == len(ids))
    wide = table.weight.is_cpu and dtype == torch.float16
    assert_same_bits(
        table.weight.grad.to_dense().cpu(), expected.to(torch.float32 if wide else dtype)[:, None].expand(-1, 32)
    )


def test_a_float16_host_table_trains_on_accumulated_gradients(device):
    table = new_layer(device, torch.float16, sparse=True, storage="host").embed
    optimizer, before = nnkit.SinkhornOptimizer(table.parameters(), 0.1), table.weight.detach().clone()
    ids = torch.arange(4, device=device)
    for _ in range(2):
        (table(ids[:3]).sum() + table(ids[1:]).sum()).backward()
    assert nnkit.clip_grad_norm_(table.parameters(), 1.0) == pytest.approx((32 * 40) ** 0.5)
    optimizer.step()
    assert (table.weight < before).all(1).tolist() == [True] * 4 + [False] * (ROWS - 4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sinkhorn", "fused"])
def test_grad_scaler_unscales_a_host_table_while_the_gpu_is_busy(kind, device):
    table = new_layer(device, sparse=kind == "sinkhorn", storage="host").embed
    build = nnkit.SinkhornOptimizer if kind == "sinkhorn" else functools.partial(torch.optim.AdamW, fused=True)
    optimizer, ids = build(table.parameters(), 0.1), torch.arange(4, device=device)
    scaler = torch.amp.GradScaler(init_scale=8.0, growth_factor=8.0, growth_interval=1)
    for upstream in (1.0, 2.0, math.inf, 3.0):
        before = table.weight.detach().clone()
        optimizer.zero_grad()
        scaler.scale(table(ids).sum() * upstream).backward()
        torch.cuda._sleep(10**8)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(table.weight, before) == (upstream == math.inf)
        assert upstream == math.inf or (table.weight.grad.to_dense()[:4] == upstream).all()


@pytest.mark.parametrize("settings", [{"sparse": True}, {"storage": "host"}], ids=str)
def test_compiles_with_a_graph_break(settings, backend, device):
    layer, (x, rows) = new_layer(device, **settings), inputs(device)
    torch.compiler.reset()
    results = []
    for run in (layer, torch.compile(layer, backend="aot_eager")):
        y = run(x, rows)
        results.append((y, torch.autograd.grad(y.sum(), layer.embed.weight)[0].to_dense()))
    torch.testing.assert_close(*results)


@pytest.mark.tilelang
@pytest.mark.parametrize("storage", ["device", "host"])
def test_fp8_lookups_decode_every_code_and_scale(storage, backend, device, poisoned_allocations):
    table = new_layer(device, num_rows=256, row_width=288, fp8=True, storage=storage).embed
    codes = (torch.arange(288) % 256).byte().expand(256, -1).contiguous().view(torch.float8_e4m3fn)
    scales = ((torch.arange(256)[:, None] + 29 * torch.arange(9)) % 256).byte()
    table.load_state_dict({"weight": codes, "scale": scales.view(torch.float8_e8m0fnu)})
    ids = torch.randperm(256)
    expected = codes.double() * scales.view(torch.float8_e8m0fnu).double().repeat_interleave(32, 1)
    found = table(ids.to(device))
    assert not found.requires_grad
    torch.testing.assert_close(found.cpu(), expected[ids].float().bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("storage", ["device", "host"])
def test_an_fp8_table_starts_normal_and_survives_casts_and_copies(storage, device):
    layer = new_layer("meta", num_rows=400, fp8=True, storage=storage).to_empty(device=device)
    layer.reset_parameters()
    everything = torch.arange(400, device=device)
    values = layer.embed(everything)
    assert values.float().std().item() == pytest.approx(0.02, rel=0.05)
    for twin in (
        copy.deepcopy(layer),
        copy.deepcopy(layer).half(),
        copy.deepcopy(layer).cpu().to(device, torch.bfloat16),
    ):
        assert (twin.embed.weight.dtype, twin.embed.scale.dtype) == (torch.float8_e4m3fn, torch.uint8)
        assert_same_bits(twin.embed(everything), values)
        twin(*inputs(device, dtype=twin.wkv.weight.dtype)).sum().backward()
        assert twin.wkv.weight.grad.any() and nnkit.split_parameters(twin)[0] == []


def test_tables_of_the_other_kind_do_not_load():
    plain, quantised = new_layer("cpu").embed, new_layer("cpu", fp8=True).embed
    floats = quantised.state_dict() | {"scale": quantised.scale.float()}
    for table, state in ((plain, quantised.state_dict()), (quantised, plain.state_dict()), (quantised, floats)):
        before = table(torch.arange(ROWS))
        with pytest.raises(RuntimeError, match=r"(weight|scale): expected"):
            table.load_state_dict(state, strict=False)
        assert_same_bits(table(torch.arange(ROWS)), before)


def test_any_embedding_can_stand_in_for_the_table():
    layer, arguments = new_layer("cpu"), inputs("cpu")
    expected, layer.embed = layer(*arguments), torch.nn.Embedding.from_pretrained(layer.embed.weight)
    layer.prefetch(arguments[1])
    assert_same_bits(layer(*arguments), expected)


def test_fp8_needs_whole_groups():
    with pytest.raises(ValueError, match="row_width: expected a multiple of 32"):
        new_layer("cpu", row_width=48, fp8=True)


@pytest.mark.tilelang
@pytest.mark.parametrize("row", [-1, ROWS, 2**32])
@pytest.mark.parametrize("settings", [{}, {"sparse": True}, {"fp8": True}], ids=str)
def test_a_row_out_of_range_is_an_error(row, settings, cpu_backend):
    x, rows = inputs("cpu", 3)
    rows = rows.long()
    rows[1, 1] = row
    with pytest.raises(ValueError, match=f"rows: expected ids from 0 to {ROWS - 1}, got {row}"):
        new_layer("cpu", **settings)(x, rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("nnkit.Engram(8, 9, heads=1).cuda().embed(ids * 2**40)", "rows"),
        ("nnkit.Engram(8, 9, heads=1, fp8=True, storage='host').cuda().embed(-ids)", "rows"),
        ("nnkit.NgramHash(9, 9, token_map=range(9)).cuda()(ids * 2**40)", "input_ids"),
        ("nnkit.ops.engram_hash(ids, ids, ids[None], ids)", "vocab_sizes"),
    ],
)
def test_a_gpu_asserts_and_reads_nothing_out_of_range(call, name):
    setup = "import torch, nnkit; nnkit.set_backend('triton'); ids = torch.tensor([[0, 1]]).cuda()"
    done = run_python(f"{setup}; {call}; torch.cuda.synchronize()")
    assert "device-side assert" in done.stderr and "illegal memory access" not in done.stderr, done.stderr[-2000:]
    assert f"Assertion `{name}" in done.stdout + done.stderr


@pytest.mark.tilelang
@pytest.mark.large
@pytest.mark.parametrize(("num_rows", "row_width"), [(2**23 + 64, 256), (2**31, 1)])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_far_end_of_a_huge_table_trains(num_rows, row_width, sparse, kernel_backend, device):
    table = new_layer(device, torch.bfloat16, num_rows, row_width, sparse=sparse).embed
    ids = torch.tensor([num_rows - 1, 0, num_rows - 1, num_rows - 33], device=device, dtype=torch.int32)
    before, upstream = table.weight.detach()[ids.long()], torch.randn(4, row_width, device=device).bfloat16()
    found = table(ids)
    assert_same_bits(found, before)
    found.backward(upstream)
    small = before[[0, 1, 3]].clone().requires_grad_()
    small.grad = torch.stack([upstream[0] + upstream[2], upstream[1], upstream[3]])
    if not sparse:
        assert_same_bits(table.weight.grad[ids[[0, 1, 3]].long()], small.grad)
        return
    # The second step finds the rows by their momentum alone.
    optimizers = [nnkit.SinkhornOptimizer([each], 0.1, momentum_dtype=torch.bfloat16) for each in (table.weight, small)]
    for _ in range(2):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    torch.testing.assert_close(table.weight[ids[[0, 1, 3]].long()], small, rtol=0, atol=2e-3)
    assert not torch.equal(small, before[[0, 1, 3]])


@pytest.mark.large
def test_the_far_end_of_a_huge_fp8_host_table(triton_backend, device):
    table = (
        new_layer("meta", num_rows=2**23 + 64, row_width=256, fp8=True, storage="host").to_empty(device=device).embed
    )
    table.weight[-1], table.scale[-1] = torch.full((256,), 1.5), 128
    assert (table(torch.tensor([2**23 + 63], device=device)) == 3).all()


def test_a_host_table_follows_the_dtype_but_not_the_device(device):
    moved = new_layer("cpu", storage="host", sparse=True)
    moved(*inputs("cpu")).sum().backward()
    values = moved.embed.weight.detach().bfloat16()
    assert torch.equal(moved.to(device, torch.bfloat16).embed.weight, values)
    assert moved.embed.weight.grad.dtype == torch.bfloat16

    with torch.device("meta"):
        deferred = new_layer(None, torch.bfloat16, storage="host")
    assert deferred.embed.weight.is_meta
    deferred.to_empty(device=device).reset_parameters()
    for layer in (moved, deferred, copy.deepcopy(moved), pickle.loads(pickle.dumps(deferred))):
        assert (layer.embed.weight.device.type, layer.wkv.weight.device) == ("cpu", device)
        assert layer.embed.weight.data_ptr() in _host_memory._pages_at
        layer(*inputs(device, dtype=torch.bfloat16))
        assert layer.embed.weight.is_pinned() == (device.type == "cuda")


def test_a_host_table_is_freed_with_its_last_tensor(device):
    layer = new_layer(device, storage="host")
    layer.prefetch(inputs(device)[1])
    row, address = layer.embed.weight.detach()[3], layer.embed.weight.data_ptr()
    assert copy.copy(layer.embed).weight.data_ptr() == address
    del layer
    gc.collect()
    assert address in _host_memory._pages_at and row.isfinite().all()
    del row
    assert address not in _host_memory._pages_at


def test_a_host_table_that_no_machine_holds_is_refused():
    with pytest.raises(MemoryError, match="cannot allocate a host table of 8,388,608"):
        new_layer("cpu", num_rows=2**31, row_width=2**20, storage="host")


def test_a_large_host_table_starts_normal_and_follows_the_seed(monkeypatch):
    monkeypatch.setattr("nnkit.modules._engram_table._INIT_PIECE", 1024)
    tables = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        with torch.inference_mode(seed == 1):
            tables.append(new_layer("cpu", torch.bfloat16, num_rows=500, storage="host").embed.weight.detach().float())
    assert torch.equal(tables[0], tables[1]) and not torch.equal(tables[0], tables[2])
    assert len(tables[0].unique(dim=0)) == 500 and tables[0].std().item() == pytest.approx(0.02, rel=0.05)


def test_a_layer_pickled_without_the_newer_attributes_runs(device):
    layer, arguments = new_layer(device, storage="host"), inputs(device)
    state = {name: value for name, value in vars(layer.embed).items() if name not in ("fp8", "scale", "_fetches")}
    expected, layer.embed = layer(*arguments), object.__new__(type(layer.embed))
    layer.embed.__setstate__(state)
    assert_same_bits(layer(*arguments), expected)


def test_prefetch_checks_its_rows_and_is_harmless_on_any_table(device):
    layer, (x, rows) = new_layer(device), inputs(device)
    expected = layer(x, rows)
    layer.prefetch(rows)
    assert_same_bits(layer(x, rows), expected)
    with pytest.raises(ValueError, match=r"rows: expected shape \[\.\.\., 2\]"):
        layer.prefetch(rows[:, :1])


@pytest.fixture
def fetches(monkeypatch):
    """Counts the lookups that are started in host tables."""
    started, start = [], fetch.Fetch.__init__
    monkeypatch.setattr(fetch.Fetch, "__init__", lambda self, *arguments: started.append(start(self, *arguments)))
    return started


@pytest.mark.tilelang
@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_prefetch_is_used_only_for_its_own_rows_and_table(mode, fetches, backend, device):
    layer = new_layer(device, storage="host")

    def check(rows, new_fetches):
        before = len(fetches)
        assert_same_bits(layer.embed(rows), F.embedding(rows, layer.embed.weight.to(device)))
        assert len(fetches) - before == new_fetches

    with mode():
        first, second = both = torch.randint(ROWS, (2, 5000, 2), device=device)
        layer.prefetch(first)
        layer.prefetch(second)
        check(both[0], 0)
        check(second.clone(), 0)
        check(first, 1)

        layer.prefetch(first)
        first.copy_(second)
        check(first, 1)
        layer.prefetch(first)
        layer.load_state_dict(new_layer(device).state_dict())
        check(first, 1)


@pytest.mark.gpu
def test_changes_that_leave_no_version_behind(device):
    layer, (x, rows) = new_layer(device, storage="host"), inputs(device)
    layer(x, rows).sum().backward()
    layer.prefetch(rows)
    torch.optim.AdamW([layer.embed.weight], lr=1.0, fused=True).step()
    assert_same_bits(layer.embed(rows), F.embedding(rows, layer.embed.weight.to(device)))
    for _ in range(2):
        rows.data.random_(ROWS)
        layer.prefetch(rows)
    assert_same_bits(layer.embed(rows), F.embedding(rows, layer.embed.weight.to(device)))


@pytest.mark.gpu
def test_a_forked_child_can_drop_a_pinned_table():
    code = """
import os, torch, nnkit
layer = nnkit.Engram(8, 2**18, heads=1, storage="host", device="cuda")
with torch.no_grad():
    layer.embed(torch.zeros(1, dtype=torch.int64, device="cuda"))
if os.fork() == 0:
    own = bytearray(2**26 - 4096)
    layer.embed.weight = None
    os._exit(own.count(1))
print(os.wait()[1])
"""
    assert run_python(code).stdout.strip() == "0"


@pytest.mark.gpu
def test_prefetch_does_not_wait_and_forward_does(triton_backend, device):
    layer, (_, rows) = new_layer(device, storage="host"), inputs(device)
    expected = layer.embed(rows).detach()
    layer.prefetch(rows)
    layer.embed(rows)
    torch.cuda._sleep(2 * 10**9)
    layer.prefetch(rows)
    assert not torch.cuda.current_stream().query()
    found = layer.embed(rows)
    layer.embed.weight.detach().zero_()
    assert_same_bits(found.detach(), expected)


@pytest.mark.gpu
def test_an_assigned_host_table_works_unpinned(device):
    layer, source, (x, rows) = new_layer(device, storage="host"), new_layer(device), inputs(device)
    layer.load_state_dict(source.state_dict() | {"embed.weight": source.embed.weight.detach().cpu()}, assign=True)
    with pytest.warns(RuntimeWarning, match="host table is not pinned"):
        layer.prefetch(rows)
    assert_same_bits(layer(x, rows), source(x, rows))


def test_a_prefetched_host_table_trains_like_one_on_the_device(device):
    layers = [new_layer(device), new_layer(device, storage="host", sparse=True)]
    layers[1].load_state_dict(layers[0].state_dict())
    optimizers = [nnkit.SinkhornOptimizer([layer.embed.weight], 0.01) for layer in layers]
    for _ in range(4):
        x, rows = inputs(device)
        for layer, optimizer in zip(layers, optimizers, strict=True):
            layer.prefetch(rows)
            checkpoint(layer, x, rows, use_reentrant=False).square().sum().backward()
            nnkit.clip_grad_norm_(layer.parameters(), 1.0)
            optimizer.step()
            layer.zero_grad()
    torch.testing.assert_close(layers[1].embed.weight, layers[0].embed.weight.cpu())
