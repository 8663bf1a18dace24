"""HybridOptimizer under accelerate does what it does in a plain loop."""

import pytest
import torch

from nnkit import HybridOptimizer
from tests.harness import assert_same_bits
from tests.integrations.training import LR, batches, decay, give_scaler, new_model, new_scaler, trained

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.usefixtures("fresh_libraries")
PRECISIONS = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def new_accelerator(precision):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, mixed_precision=precision)
    if precision == "fp16":
        give_scaler(accelerator, new_scaler(accelerator.device))
    return accelerator


def prepared(accelerator, model, **settings):
    optimizer = HybridOptimizer(model, LR, **settings)
    return accelerator.prepare(model, optimizer, decay(optimizer))


def accelerated_loop(accelerator, model, optimizer, schedule, data, max_norm=None):
    for ids in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(ids.to(accelerator.device))["loss"])
            if max_norm and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("storage", ["device", "host"])
def test_it_accumulates_and_resumes(precision, storage, device, tmp_path):
    for resumes, data in enumerate(batches().chunk(2)):
        accelerator = new_accelerator(precision)
        model, *others = prepared(accelerator, new_model(storage=storage))
        if resumes:
            accelerator.load_state(tmp_path, {"weights_only": True})
        accelerated_loop(accelerator, model, *others, data)
        accelerator.save_state(tmp_path)
    plain, scaler = new_model(device, storage=storage), new_scaler(device, precision == "fp16")
    expected = trained(plain, HybridOptimizer(plain, LR), autocast=PRECISIONS[precision], scaler=scaler)
    assert_same_bits(model.state_dict(), expected)
    assert plain.moe.gate.e_score_correction_bias.any()


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_accelerate_can_clip_instead(precision, device):
    accelerator = new_accelerator(precision)
    model, optimizer, schedule = prepared(accelerator, new_model(sparse=False), max_grad_norm=None)
    accelerated_loop(accelerator, model, optimizer, schedule, batches(), max_norm=0.5)

    plain, scaler = new_model(device, sparse=False), new_scaler(device, precision == "fp16")
    own = HybridOptimizer(plain, LR, max_grad_norm=None)

    def clip():
        scaler.unscale_(own)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)

    expected = trained(plain, own, autocast=PRECISIONS[precision], scaler=scaler, before_step=clip)
    assert_same_bits(model.state_dict(), expected)
    assert float(optimizer.optimizer.grad_norm) == pytest.approx(0.5, rel=1e-4)
