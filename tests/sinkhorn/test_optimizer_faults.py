"""A step that meets a gradient which is not finite, or runs out of memory, leaves all as it was."""

import contextlib
import copy
import math
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nnkit
from nnkit import SinkhornOptimizer
from nnkit._diagnose.cases.sinkhorn import SPARSE_STEP
from tests.cases.case import Maker
from tests.examples.runs import forbidden_syncs
from tests.harness import assert_same_bits, tensors_in

# The interpreter's NumPy warns of each infinity and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)")


def build(*devices, dtype=torch.float32, rows=(12, 12), width=8):
    generator = torch.Generator().manual_seed(0)
    tables = [torch.randn(count, width, generator=generator) for count in rows]
    params = [nn.Parameter(table.to(device, dtype)) for table, device in zip(tables, devices, strict=True)]
    return params, SinkhornOptimizer(params, 0.1, steps=3, weight_decay=0.1)


def give_gradients(params, seed, fault=None, sparse=False):
    """The fault and the sparse gradient are the last table's."""
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)
    if fault is not None:
        params[-1].grad[2, 1] = fault
    if sparse:
        params[-1].grad = params[-1].grad.to_sparse(1)


def everything(params, optimizer):
    return [params, optimizer.state_dict()["state"]]


def catch_up(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def assert_is_skipped(devices, fault, **kind):
    dtype = kind.pop("dtype", torch.float32)
    (params, optimizer), clean = build(*devices, dtype=dtype), build(*devices, dtype=dtype)
    for run in ((params, optimizer), clean):
        give_gradients(run[0], 0, **kind)
        run[1].step()
    give_gradients(params, 1, fault, **kind)
    optimizer.step()
    assert_same_bits(everything(params, optimizer), everything(*clean))
    assert optimizer.skipped_steps == 1 and clean[1].skipped_steps == 0

    give_gradients(clean[0], 2, **kind)
    clean[1].step()
    give_gradients(params, 2, **kind)
    with pytest.warns(RuntimeWarning, match=r"skipped a step whose gradient was not finite \(1 so far") as caught:
        optimizer.step()
    assert __file__ in [each.filename for each in caught]
    assert_same_bits(everything(params, optimizer), everything(*clean))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "SinkhornOptimizer")
        optimizer.step()


@pytest.mark.tilelang
@pytest.mark.parametrize("fault", [math.nan, -math.inf, 1e30])
def test_a_dense_step_is_skipped_whole(fault, backend, device):
    assert_is_skipped([device, device], fault)


@pytest.mark.tilelang
def test_a_sparse_steps_kernels_skip_by_themselves(kernel_backend, device):
    """On an accelerator, the host launches them without knowing whether the gradient is finite."""
    arguments = SPARSE_STEP.inputs(Maker((12,), torch.float32, device), width=8, steps=3, weight_decay=0.1)
    arguments["values"][2, 1] = math.nan
    stepped = copy.deepcopy(arguments)
    SPARSE_STEP.op(**stepped)
    assert_same_bits(*([each[name] for name in ("weight", "buffer", "row_decay")] for each in (stepped, arguments)))


@pytest.mark.tilelang
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_or_sparse_step_is_skipped_whole(sparse, dtype, backend, device):
    assert_is_skipped([device, device], math.nan, sparse=sparse, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [1, -1], ids=["on the host", "on the device"])
def test_a_fault_on_one_device_skips_the_step_on_all(order, device):
    assert_is_skipped([device, "cpu"][::order], math.inf)


@pytest.mark.tilelang
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_the_op_says_whether_it_stepped(fault, backend, device):
    weight, grad, buffer = torch.randn(3, 12, 8, device=device)
    assert nnkit.ops.sinkhorn_update(weight, grad, buffer, 0.1, steps=3, weight_decay=0.1)
    before = copy.deepcopy([weight, buffer])
    grad[2, 1] = fault
    assert not nnkit.ops.sinkhorn_update(weight, grad, buffer, 0.1, steps=3, weight_decay=0.1)
    assert_same_bits([weight, buffer], before)


@pytest.mark.filterwarnings("ignore:SinkhornOptimizer skipped")
def test_only_a_long_run_of_them_raises(device):
    params, optimizer = build(device, device)

    def steps(count, fault):
        for seed in range(count):
            give_gradients(params, seed, fault)
            optimizer.step()
            catch_up(device)

    steps(49, math.nan)
    steps(1, None)
    before = copy.deepcopy(everything(params, optimizer))
    steps(50, math.nan)
    with pytest.raises(FloatingPointError, match="skipped the last 50 steps"):
        optimizer.step()
    assert_same_bits(everything(params, optimizer), before)
    steps(1, None)
    assert optimizer.state[params[0]]["step"] == 2
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.skipped_steps == 99 and pickle.loads(pickle.dumps(optimizer)).skipped_steps == 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:SinkhornOptimizer skipped")
def test_skipping_never_waits_and_replays_in_a_cuda_graph(backend, device):
    (params, optimizer), graph = build(device, device, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    for fault in (None, math.nan, None):
        give_gradients(params, 0, fault)
        with forbidden_syncs():
            optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for value, moves in ((math.nan, False), (1.0, True)):
        before = params[0].detach().clone()
        params[1].grad[0, 0] = value
        graph.replay()
        assert torch.equal(params[0], before) != moves
    assert optimizer.skipped_steps == 2 and optimizer.state[params[0]]["step"] == 3


class MemoryLimit(TorchDispatchMode):
    """Fails an operation whose results take the new tensors that are alive past `limit` bytes."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.sizes = limit, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op._schema.is_mutable and not op.is_view:
            made = [tensor.untyped_storage() for tensor in tensors_in(result) if not tensor.is_sparse]
            self.sizes.update((storage, storage.nbytes()) for storage in made)
        if sum(self.sizes.values()) > self.limit:
            raise torch.OutOfMemoryError
        return result


@contextlib.contextmanager
def cuda_memory_limit(limit):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + limit) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def assert_fails_whole_or_succeeds(run, clean, limited, limits, sparse):
    """Retries each of two steps, the first of which makes the state, with more and more memory."""
    for seed in range(2):
        give_gradients(run[0], seed, sparse=sparse)
        before = copy.deepcopy(everything(*run))
        for limit in limits:
            try:
                with limited(limit):
                    run[1].step()
                break
            except torch.OutOfMemoryError:
                assert_same_bits(everything(*run), before)
        assert limit > limits[0]
        give_gradients(clean[0], seed, sparse=sparse)
        clean[1].step()
        assert_same_bits(everything(*run), everything(*clean))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_step_that_runs_out_of_memory_can_be_retried(sparse, dtype, monkeypatch, visible_allocations):
    # The margin for small tensors would hide a bound that is too low.
    monkeypatch.setattr("nnkit.optim._steps._SMALL_POOL", ())
    runs = [build("cpu", "cpu", dtype=dtype, rows=(8, 256), width=64) for _ in range(2)]
    assert_fails_whole_or_succeeds(*runs, MemoryLimit, [int(2**14 * 1.1**power) for power in range(60)], sparse)


@pytest.mark.tilelang
@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_step_that_runs_out_of_gpu_memory_can_be_retried(sparse, backend, device):
    runs = [build(device, device, dtype=torch.bfloat16, rows=(64, 2**16), width=256) for _ in range(2)]
    limits = [*range(0, 2**28, 2**21), *range(2**28, 2**31, 2**24)]
    assert_fails_whole_or_succeeds(*runs, cuda_memory_limit, limits, sparse)
