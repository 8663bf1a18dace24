"""A host table is staged through the kernels, on its GPU or in the interpreter, and steps as a device table does."""

import copy
import io
import math
import pickle

import pytest
import torch

import nnkit
from nnkit import HybridOptimizer, SinkhornOptimizer
from nnkit.modules import _host_memory
from nnkit.ops.sinkhorn import coasting
from tests.harness import assert_same_bits, map_tensors
from tests.sinkhorn.test_optimizer_faults import MemoryLimit, cuda_memory_limit

pytestmark = [
    pytest.mark.usefixtures("triton_backend"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)", "ignore:.*Optimizer skipped"),
]
ROWS = 60


class Run:
    """A table, alone in a SinkhornOptimizer or with its layer in a HybridOptimizer."""

    def __init__(self, storage, device, dtype=torch.float32, rows=ROWS, width=6, hybrid=False, **settings):
        torch.manual_seed(0)
        sizes = {"heads": 1, "row_width": width, "streams": 1}
        self.layer = nnkit.Engram(4, rows, **sizes, sparse=True, storage=storage, dtype=dtype).to(device)
        self.device, self.table, settings = device, self.layer.embed, {"steps": 3, "momentum": 0.5} | settings
        if hybrid:
            overrides = {"muon": "adamw", "embed": settings}
            self.optimizer = HybridOptimizer(self.layer, 0.01, max_grad_norm=0.1, overrides=overrides)
        else:
            self.optimizer = SinkhornOptimizer(self.table.parameters(), 0.1, **settings)

    def backward(self, seed, count=12, scale=1.0):
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(self.table.num_rows, (count,), generator=generator).to(self.device)
        upstream = torch.randn(count, self.table.row_width, generator=generator) * scale
        (found := self.table(ids)).backward(upstream.to(found))
        self.layer.wkv.weight.grad = torch.full_like(self.layer.wkv.weight, 0.1)

    def train(self, seeds, **gradient):
        for seed in seeds:
            self.backward(seed, **gradient)
            self.optimizer.step()
            self.layer.zero_grad()
        return self

    def held(self):
        """Read on the CPU, the host table first and with no wait for the GPU before it."""
        everything = [self.table.weight, self.optimizer.state_dict()["state"], self.layer.wkv.weight]
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), everything)


@pytest.fixture
def staged(monkeypatch):
    """The ids of each copy of momentum from a host table."""
    copies, copy_rows = [], coasting.copy_rows
    monkeypatch.setattr(coasting, "copy_rows", lambda *given: copies.append(given[1].tolist()) or copy_rows(*given))
    return copies


def set_limits(monkeypatch, scan, piece, room):
    monkeypatch.setattr(coasting, "SCAN", scan)
    monkeypatch.setattr(coasting, "_PIECE", piece)
    monkeypatch.setattr("nnkit.optim._table_steps._MOST_STAGED_BYTES", room)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 5, "tau": 0.5},
        {"hybrid": True},
        {"dtype": torch.bfloat16, "momentum_dtype": torch.bfloat16, "weight_decay": 0.1, "nesterov": False},
    ],
    ids=["masked", "hybrid", "bfloat16"],
)
def test_it_gets_the_bits_of_a_device_table(settings, staged, device):
    expected = Run("device", device, **settings).train(range(3)).held()
    assert not staged
    assert_same_bits(Run("host", device, **settings).train(range(3)).held(), expected)
    # The first step has no row that coasts, and each later one fetches them once for all its rounds.
    assert len(staged) == 2


def test_rows_beyond_the_room_are_read_in_place(staged, device, monkeypatch, poisoned_allocations):
    set_limits(monkeypatch, scan=25, piece=8, room=5 * 24)
    runs = [Run(storage, device, weight_decay=0.1) for storage in ("host", "device")]
    for run in runs:
        run.train([0], count=40).train([1])
    assert [len(ids) for ids in staged] == [5]
    torch.testing.assert_close(*(run.held() for run in runs))


def test_accumulated_and_edited_gradients_count_as_they_stand(device):
    runs, norms = [Run(storage, device) for storage in ("host", "device")], []
    for run in runs:
        run.backward(0)
        run.backward(1)
        run.table.weight.grad.data._values().mul_(3)
        norms.append(nnkit.clip_grad_norm_(run.table.parameters(), 0.5))
        assert norms[-1].device == run.table.weight.grad.device == run.table.weight.device
        run.optimizer.step()
    torch.testing.assert_close(*([norm.cpu(), run.held()] for norm, run in zip(norms, runs, strict=True)))


def test_a_step_that_is_not_finite_changes_nothing(device):
    run = Run("host", device, hybrid=True).train([0])
    before = run.held()
    assert_same_bits(run.train([1], scale=math.inf).held(), before)
    assert run.optimizer.skipped_steps == 1


def test_saved_and_copied_state_resumes_exactly(staged, device):
    run, file = Run("host", device).train([0]), io.BytesIO()
    torch.save([run.layer.state_dict(), saved := run.optimizer.state_dict()], file)
    assert {name: each.device.type for name, each in saved["state"][0].items()} == dict.fromkeys(
        ("momentum_buffer", "step", "row_decay", "row_norm"), "cpu"
    )
    file.seek(0)
    loaded = Run("host", device)
    for each, state in zip((loaded.layer, loaded.optimizer), torch.load(file), strict=True):
        each.load_state_dict(state)
    assert _host_memory.can_pin(loaded.optimizer.state[loaded.table.weight]["momentum_buffer"])
    twins = [loaded, copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    expected = run.train([1]).held()
    for twin in twins:
        assert_same_bits(twin.train([1]).held(), expected)
    assert len(staged) == 4


def test_steps_may_change_between_the_kernels_and_the_cpu(device):
    runs = [Run(storage, device) for storage in ("host", "device")]
    for run in runs:
        run.train([0])
        with nnkit.use_backend("eager"):
            run.train([1])
            run.train([2]).backward(3)
        run.optimizer.step()
        run.table.weight.grad = run.table.weight.grad.to_dense()
        with nnkit.use_backend("eager"):
            run.optimizer.step()
    torch.testing.assert_close(*(run.held() for run in runs))


def assert_fails_whole_or_succeeds(run, clean, limited, limits, count):
    for seed in range(2):
        run.backward(seed, count)
        before = run.held()
        for limit in limits:
            try:
                with limited(limit):
                    run.optimizer.step()
                break
            except torch.OutOfMemoryError:
                assert_same_bits(run.held(), before)
        assert limit > limits[0]
        run.layer.zero_grad()
        assert_same_bits(run.held(), clean.train([seed], count=count).held())


def test_a_step_that_runs_out_of_memory_can_be_retried(device, monkeypatch, visible_allocations):
    # The margin for small tensors would hide a bound that is too low.
    monkeypatch.setattr("nnkit.optim._steps._SMALL_POOL", ())
    runs = [Run("host", device, weight_decay=0.1) for _ in range(2)]
    assert_fails_whole_or_succeeds(*runs, MemoryLimit, [int(2**9 * 1.5**power) for power in range(20)], 12)


@pytest.mark.gpu
def test_a_step_that_runs_out_of_gpu_memory_can_be_retried(device):
    runs = [Run("host", device, rows=2**17, width=64, hybrid=True) for _ in range(2)]
    assert_fails_whole_or_succeeds(*runs, cuda_memory_limit, range(0, 2**30, 2**23), 2**16)


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_the_live_rows(device, monkeypatch):
    set_limits(monkeypatch, scan=2**13, piece=2**12, room=2**19)
    runs, peaks = [Run(storage, device, rows=2**17, width=64, momentum=0.95) for storage in ("host", "device")], []
    for seed, count in enumerate((2**14, 2**18)):
        runs[1].train([seed], count=count).train([2])
        runs[0].train([seed], count=count)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runs[0].train([2])
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= peaks[0] + 2**18
    torch.testing.assert_close(*(run.held() for run in runs))


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [torch.cuda.current_stream, torch.cuda.Stream])
def test_the_cpu_may_read_at_once_while_the_gpu_is_busy(stream, device):
    runs = [Run(storage, device, rows=2**18, width=64, hybrid=True, steps=11) for storage in ("host", "device")]
    with torch.cuda.stream(stream()):
        for seed in range(3):
            results = []
            for run in runs:
                run.table.weight.grad = None
                found = run.table(torch.arange(seed, 2**18, 3, device=device))
                found.register_hook(lambda _: torch.cuda._sleep(10**7))
                found.sin().sum().backward()
                grad = run.table.weight.grad._values()[-100:].to("cpu", copy=True)
                run.optimizer.step()
                results.append([grad, run.table.weight.detach()[-100:].to("cpu", copy=True), run.held()])
            assert_same_bits(*results)


@pytest.mark.gpu
def test_a_table_that_would_crowd_the_gpu_is_left_to_the_cpu(staged, device, monkeypatch):
    monkeypatch.setattr("nnkit.optim._host_tables._MOST_SHARE", 0)
    monkeypatch.setattr("nnkit.backend._warned", set())
    with nnkit.use_backend("auto"), pytest.warns(RuntimeWarning, match="an eighth of the GPU's memory"):
        run = Run("host", device).train(range(2))
    assert not staged
    torch.testing.assert_close(run.held(), Run("device", device).train(range(2)).held())
