"""The tilelang backend's sparse step as Ascend would get it, and its host tables."""

import pytest
import torch

pytest.importorskip("tilelang")

import nnkit
from nnkit._diagnose.cases.sinkhorn import SPARSE_STEP
from nnkit.kernels.tilelang import launch
from tests.ascend.emulator import built, emulate
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, run
from tests.sinkhorn.test_host_tables import Run

pytestmark = pytest.mark.usefixtures("tilelang_backend", "poisoned_allocations")


def test_the_ascendc_takes_the_dense_step_with_its_rounding_noise(monkeypatch):
    emulate(monkeypatch, built)
    arguments = SPARSE_STEP.inputs(Maker((101,), torch.bfloat16, "cpu"), width=264, steps=3, weight_decay=0.1)
    ours = assert_matches_definition(SPARSE_STEP, arguments).outputs[-1]
    assert (ours != run(SPARSE_STEP, SPARSE_STEP.definition, arguments).outputs[-1]).float().mean() < 1e-3


def test_the_hybrid_optimizer_clips_and_steps_a_sparse_table(device):
    ours, expected = (Run("device", device, width=8, hybrid=True, weight_decay=0.1) for _ in range(2))
    with nnkit.use_backend("eager"):
        expected.train(range(3))
    torch.testing.assert_close(ours.train(range(3)).held(), expected.held())


@pytest.mark.parametrize("hybrid", [False, True], ids=["sinkhorn", "hybrid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_host_table_trains_as_on_the_eager_backend(dtype, hybrid, device, monkeypatch):
    def trained():
        training = Run("host", device, dtype, hybrid=hybrid, weight_decay=0.1)
        # In 16 bits, this other parameter would need a kernel.
        training.layer.wkv.float()
        training.train(range(2))
        training.backward(2)
        nnkit.clip_grad_norm_(training.table.parameters(), 0.5)
        training.optimizer.step()
        training.table.weight.grad = torch.ones_like(training.table.weight)
        training.optimizer.step()
        return training.held()

    monkeypatch.setattr(launch, "_compiled", lambda *_: pytest.fail("a kernel was launched"))
    with nnkit.use_backend("eager"):
        expected = trained()
    assert_same_bits(trained(), expected)
