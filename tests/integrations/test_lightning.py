"""HybridOptimizer under Lightning does what it does in a plain loop."""

import pytest
import torch

from nnkit import HybridOptimizer
from tests.harness import assert_same_bits
from tests.integrations.training import LR, STEPS, batches, decay, new_model, new_scaler, plain_loop, trained

lightning = pytest.importorskip("lightning.pytorch")
environments = pytest.importorskip("lightning.pytorch.plugins.environments")
pytestmark = pytest.mark.usefixtures("fresh_libraries")
PRECISIONS = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Module(lightning.LightningModule):
    """Each epoch is one step."""

    def __init__(self, model, scheduled=True, **settings):
        super().__init__()
        self.model, self.scheduled, self.settings, self.seen = model, scheduled, settings, []

    def train_dataloader(self):
        return torch.utils.data.DataLoader(batches().split(2)[self.current_epoch], batch_size=None)

    def training_step(self, ids):
        return self.model(ids)["loss"]

    def configure_optimizers(self):
        optimizer = HybridOptimizer(self, LR, **self.settings)
        schedule = {"lr_scheduler": {"scheduler": decay(optimizer), "interval": "step"}} if self.scheduled else {}
        return {"optimizer": optimizer, **schedule}

    def on_train_epoch_end(self):
        # This is Lightning's wrapper, which inherits from the optimizer's class.
        optimizer = self.optimizers()
        self.seen.append(readings(optimizer, "model.moe.gate"))


def readings(optimizer, router="moe.gate"):
    return [optimizer.grad_norm, optimizer.skipped_steps, optimizer.expert_load[router].counts]


def fit(module, folder, device, epochs=STEPS, resumes=False, **settings):
    """Leaves a checkpoint, and the model on the CPU."""
    settings = {"logger": False, "accumulate_grad_batches": 2, "reload_dataloaders_every_n_epochs": 1} | settings
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    # Left to look for a cluster, Lightning would start MPI if that is installed.
    alone = {"accelerator": device.type, "devices": 1, "plugins": [environments.LightningEnvironment()]}
    if settings.get("precision") == "16-mixed":
        # On a CPU, Lightning would take bfloat16 instead.
        alone["plugins"] += [
            lightning.plugins.MixedPrecision(settings.pop("precision"), device.type, new_scaler(device))
        ]
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=epochs, **alone, **quiet, **settings)
    trainer.fit(module, ckpt_path=folder / "last.ckpt" if resumes else None, weights_only=True)
    trainer.save_checkpoint(folder / "last.ckpt")
    return module.model.to(device).state_dict()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("storage", ["device", "host"])
def test_it_accumulates_and_resumes(precision, storage, device, tmp_path):
    plain, scaler = new_model(device, storage=storage), new_scaler(device, precision == "16-mixed")
    optimizer = HybridOptimizer(plain, LR)
    expected = [readings(optimizer) for _ in plain_loop(plain, optimizer, PRECISIONS[precision], scaler)]
    first, second = (Module(new_model(storage=storage)) for _ in range(2))
    fit(first, tmp_path, device, epochs=2, precision=precision)
    assert_same_bits(fit(second, tmp_path, device, resumes=True, precision=precision), plain.state_dict())
    assert_same_bits([each[::2] for each in first.seen + second.seen], [each[::2] for each in expected])
    assert_same_bits(first.seen, expected[:2])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_can_clip_instead(precision, device, tmp_path):
    plain, scaler = new_model(device, sparse=False), new_scaler(device, precision == "16-mixed")
    optimizer = HybridOptimizer(plain, LR, max_grad_norm=None)

    def clip():
        scaler.unscale_(optimizer)
        # Lightning sums the norms in the groups' order.
        torch.nn.utils.clip_grad_norm_([param for group in optimizer.param_groups for param in group["params"]], 0.5)

    expected = trained(plain, optimizer, autocast=PRECISIONS[precision], scaler=scaler, before_step=clip)
    module = Module(new_model(sparse=False), max_grad_norm=None)
    assert_same_bits(fit(module, tmp_path, device, precision=precision, gradient_clip_val=0.5), expected)
    assert float(module.seen[-1][0]) == pytest.approx(0.5, rel=1e-4)


class Thaw(lightning.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.model.moe, module.model.mix])

    def finetune_function(self, module, epoch, optimizer):
        layers = [module.model.moe, module.model.mix]
        if epoch == 1:
            self.unfreeze_and_add_param_group(layers, optimizer)
        elif epoch > 1:
            # On resuming, Lightning freezes them again.
            self.make_trainable(layers)


def test_thawed_layers_train_and_resume(device, tmp_path):
    plain = new_model(device)
    thawed = torch.nn.ModuleList([plain.moe, plain.mix]).requires_grad_(False)
    optimizer = HybridOptimizer(plain, LR)
    for step in plain_loop(plain, optimizer, scheduled=False):
        if step == 0:
            optimizer.add_param_group({"params": thawed.requires_grad_().parameters(), "lr": LR / 10})
    fit(Module(new_model(), scheduled=False), tmp_path, device, epochs=2, callbacks=Thaw())
    resumed = fit(Module(new_model(), scheduled=False), tmp_path, device, resumes=True, callbacks=Thaw())
    assert_same_bits(resumed, plain.state_dict())
    assert not torch.equal(plain.mix.weight, new_model(device).mix.weight)


def test_the_learning_rate_monitor_reads_every_group(device, tmp_path):
    monitor = lightning.callbacks.LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
    logger = lightning.loggers.CSVLogger(tmp_path)
    fit(module := Module(new_model()), tmp_path, device, callbacks=monitor, logger=logger, log_every_n_steps=1)
    groups = HybridOptimizer(module, LR).param_groups
    rates = [LR * ((STEPS - batch // 2) / STEPS) for batch in range(2 * STEPS)]
    assert list(monitor.lrs.values()) == [rates] * len(groups)
