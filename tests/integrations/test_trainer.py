"""Trainer does what a plain loop does, with whichever optimizer and settings the user names."""

import math

import pytest
import torch
from torch import nn

import nnkit
from nnkit import HybridOptimizer
from tests.harness import assert_same_bits
from tests.integrations.models import VOCABULARY, deepseek_v4, tiny, transformers
from tests.integrations.training import LR, STEPS, Model, batches, give_scaler, new_model, plain_loop, trained

pytest.importorskip("accelerate")
pytestmark = pytest.mark.usefixtures("fresh_libraries")
patch = nnkit.integrations.transformers.patch
# TrainingArguments' defaults.
USUAL = {"weight_decay": 0.0, "adamw_betas": (0.9, 0.999), "adamw_eps": 1e-8}


class Config(transformers.PreTrainedConfig):
    model_type = "trained_with_nnkit"


class Layer(transformers.GradientCheckpointingLayer, Model):
    pass


class Pretrained(transformers.PreTrainedModel):
    config_class, supports_gradient_checkpointing = Config, True
    _tied_weights_keys = {"layer.head.weight": "layer.embed.weight"}  # noqa: RUF012

    def __init__(self, **settings):
        super().__init__(Config(tie_word_embeddings=True))
        self.layer, self.gradient_checkpointing = Layer(**settings), False
        self.post_init()

    def get_input_embeddings(self):
        return self.layer.embed

    def get_output_embeddings(self):
        return self.layer.head

    def forward(self, input_ids):
        return self.layer(input_ids)


def new_trainer(model, folder, keywords=None, data=None, **arguments):
    usual = {"learning_rate": LR, "max_steps": STEPS, "per_device_train_batch_size": 2, "logging_steps": 1}
    usual |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential", "save_strategy": "no"}
    usual |= {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(folder, **usual | arguments)
    # With several GPUs, Trainer would split each batch among them.
    args._n_gpu = min(args.n_gpu, 1)
    data = data or [{"input_ids": ids} for ids in batches().flatten(0, 1)]
    return nnkit.integrations.transformers.Trainer(model, args, train_dataset=data, **keywords or {})


def run(trainer, **settings):
    trainer.train(**settings)
    return trainer.model.state_dict()


def logged(trainer, *names):
    return [[entry[name] for name in names] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("model", "arguments", "keywords", "settings"),
    [
        ({}, {}, {}, {}),
        ({"storage": "host"}, {"bf16": True, "max_grad_norm": 0.0}, {}, {"max_grad_norm": None}),
        (
            {"sparse": False},
            {"weight_decay": 0.3, "max_grad_norm": 0.5, "adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3},
            {"overrides": {"mix": "adamw"}, "balance_rate": 0.1},
            {"weight_decay": 0.3, "max_grad_norm": 0.5, "adamw_betas": (0.5, 0.6), "adamw_eps": 1e-3},
        ),
        ({}, {"fp16": True}, {}, {}),
    ],
    ids=["defaults", "host table", "settings", "fp16"],
)
def test_it_trains_and_logs_as_a_plain_loop(model, arguments, keywords, settings, device, tmp_path):
    trainer, plain = new_trainer(new_model(**model), tmp_path, keywords, **arguments), new_model(device, **model)
    optimizer, expected, skips = HybridOptimizer(plain, LR, **USUAL | settings | keywords), [], 0
    autocast = torch.bfloat16 if "bf16" in arguments else torch.float16 if "fp16" in arguments else None
    scaler = None
    if "fp16" in arguments:
        # The first step overflows, and the scale then falls far enough for the others.
        scaler, other = (torch.amp.GradScaler(device.type, 2.0**40, backoff_factor=2.0**-32) for _ in range(2))
        give_scaler(trainer.accelerator, other)
    for _ in plain_loop(plain, optimizer, autocast, scaler):
        load, skipped = optimizer.expert_load["moe.gate"], int(optimizer.skipped_steps) - skips
        expected.append([float(optimizer.grad_norm), float(load.max_violation), int(load.idle), skipped])
        skips += skipped
    assert_same_bits(run(trainer), plain.state_dict())
    found = logged(trainer, "grad_norm", "expert_max_violation", "idle_experts", "skipped_steps")
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert skips == ("fp16" in arguments) and expected[-1][0] > 1 and plain.moe.gate.e_score_correction_bias.any()


def test_adam_settings_reach_only_adamw_and_yield_to_overrides(tmp_path):
    keywords = {"overrides": {"norm": {"eps": 1e-20}}}
    optimizer = new_trainer(new_model(), tmp_path, keywords, adam_beta2=0.5, adam_epsilon=0.25).create_optimizer()
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert [groups[name]["eps"] == 0.25 for name in ("mix.bias", "norm.bias", "embed.weight")] == [True, False, False]
    assert groups["norm.bias"]["betas"] == (0.9, 0.5)


@pytest.mark.parametrize("route", ["optimizers", "optimizer_cls_and_kwargs", "model_init", "torch_compile"])
def test_other_ways_to_the_same_run(route, device, tmp_path, monkeypatch):
    if route == "torch_compile":
        # On a GPU, transformers and accelerate would turn TF32 on for the rest of the process.
        monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
        device = "cpu"
    model, plain, settings = new_model(device), new_model(device), USUAL | {"max_grad_norm": 0.25}
    if route == "optimizers":
        trainer = new_trainer(model, tmp_path, {route: (HybridOptimizer(model, LR, **settings), None)})
    elif route == "optimizer_cls_and_kwargs":
        trainer = new_trainer(model, tmp_path, {route: (HybridOptimizer, {"max_grad_norm": 0.25})})
    elif route == "model_init":
        trainer = new_trainer(None, tmp_path, {route: lambda: new_model()}, max_grad_norm=0.25)
        trainer.train()
    else:
        trainer = new_trainer(model, tmp_path, max_grad_norm=0.25, torch_compile_backend="eager", use_cpu=True)
        plain.compile(backend="eager")
    assert_same_bits(run(trainer), trained(plain, HybridOptimizer(plain, LR, **settings)))


def test_gradient_checkpointing_counts_each_token_once(tmp_path):
    name = "activation_checkpointing"
    name = name if hasattr(transformers.TrainingArguments, name) else "gradient_checkpointing"
    trainers = [new_trainer(new_model(kind=Pretrained), tmp_path, **{name: on}) for on in (False, True)]
    passes = []
    trainers[1].model.layer.moe.register_forward_pre_hook(lambda *_: passes.append(None))
    assert_same_bits(*map(run, trainers))
    assert len(passes) == 4 * STEPS
    assert trainers[1].optimizer.optimizer.expert_load["layer.moe.gate"].counts.sum() == 2 * batches(2).numel()


@pytest.mark.parametrize("max_norm", [0.5, 0.0])
@pytest.mark.parametrize("sparse", [True, False])
def test_another_optimizer_still_clips_and_balances(sparse, max_norm, device, tmp_path):
    plain, expected = new_model(device, sparse=sparse), []

    def clip_and_balance():
        norm = nnkit.clip_grad_norm_(plain.parameters(), max_norm or math.inf)
        expected.append([float(norm), float(nnkit.balance_experts(plain, 0.1)["moe.gate"].max_violation)])

    arguments = {"optim": "sgd", "max_grad_norm": max_norm}
    trainer = new_trainer(new_model(sparse=sparse), tmp_path, {"balance_rate": 0.1}, **arguments)
    state = trained(plain, torch.optim.SGD(plain.parameters(), LR), before_step=clip_and_balance)
    torch.testing.assert_close(run(trainer), state)
    torch.testing.assert_close(logged(trainer, "grad_norm", "expert_max_violation"), expected, rtol=1e-5, atol=0)


def test_a_skipped_step_is_logged_once(tmp_path):
    scales = [1.0] * 4 + [math.inf] + [1.0] * 11
    data = [{"input_ids": ids, "scale": scale} for ids, scale in zip(batches().flatten(0, 1), scales, strict=True)]
    trainer = new_trainer(new_model(), tmp_path, data=data, logging_steps=2)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        assert all(tensor.isfinite().all() for tensor in run(trainer).values())
    assert logged(trainer, "skipped_steps") == [[1], [0]]


def with_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["mix"], lora_dropout=0.1)
    return peft.get_peft_model(new_model(kind=Pretrained), config)


RESUMED = {
    "module": (lambda: new_model(dropout=0.1, storage="host"), {"bf16": True}),
    "16-bit": (lambda: new_model(kind=Pretrained, dropout=0.1).bfloat16(), {}),
    "adapter": (with_adapter, {}),
    # On a GPU, transformers' own backward need not give the same bits twice.
    "patched": (lambda: patch(tiny("deepseek_v4")), {"max_steps": 2, "use_cpu": True}),
}


@pytest.mark.parametrize("kind", RESUMED)
def test_it_resumes_bit_for_bit(kind, tmp_path):
    build, arguments = RESUMED[kind]
    arguments = arguments | {"save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "random"}
    data = [{"input_ids": ids, "labels": ids} for ids in batches().flatten(0, 1)] if kind == "patched" else None
    whole = new_trainer(build(), tmp_path / "whole", data=data, **arguments)
    expected = run(whole)
    resumed = new_trainer(build(), tmp_path / "resumed", data=data, **arguments)
    assert_same_bits(run(resumed, resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1")), expected)
    assert logged(resumed, "loss", "grad_norm") == logged(whole, "loss", "grad_norm")
    fresh = build().state_dict()
    moved = {name for name in fresh if not torch.equal(fresh[name], expected[name].cpu())}
    if kind == "adapter":
        assert moved == {name for name in fresh if "lora_" in name}
    elif kind == "patched":
        loaded = type(tiny("deepseek_v4")).from_pretrained(tmp_path / "whole/checkpoint-2").state_dict()
        assert_same_bits([loaded[name] for name in expected], [each.cpu() for each in expected.values()])
    else:
        assert all(name in moved for name in fresh if name.endswith(("embed.weight", "correction_bias")))


def test_a_checkpoint_with_other_names_is_refused(tmp_path):
    tiny("deepseek_v4").save_pretrained(tmp_path / "original")
    with pytest.raises(ValueError, match="checkpoint: expected the model's names"):
        new_trainer(patch(tiny("deepseek_v4")), tmp_path).train(str(tmp_path / "original"))


def test_a_v4_is_pretrained_from_its_config_on_packed_documents_and_resumed(tmp_path, device):
    def trainer(folder, seed):
        torch.manual_seed(seed)
        saving = {"save_strategy": "steps", "save_steps": 6, "gradient_accumulation_steps": 1}
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
        model = patch(deepseek_v4(rms_norm_eps=1e-6, compress_rates=rates, index_topk=2))
        for name, param in model.named_parameters():
            param.register_hook(lambda grad, name=name: learning.add(name) if grad.any() else None)
        return new_trainer(model, tmp_path / folder, data=data, max_steps=8, per_device_train_batch_size=4, **saving)

    # Each document counts up from a token of its own.
    positions = torch.cat([torch.arange(length) for length in (19, 3, 10)])
    documents = (positions == 0).cumsum(0) + 3 * torch.arange(32).unsqueeze(1)
    rows, learning = (positions + 7 * documents) % (VOCABULARY - 1) + 1, set()
    data = [{"input_ids": ids, "labels": ids.where(positions > 0, -100), "position_ids": positions} for ids in rows]
    whole, resumed = trainer("whole", 0), trainer("resumed", 1)
    with nnkit.use_backend("triton" if device.type == "cuda" else "eager"):
        expected = run(whole)
        continued = run(resumed, resume_from_checkpoint=str(tmp_path / "whole/checkpoint-6"))
    losses, idle, indexer_losses = zip(*logged(whole, "loss", "idle_experts", "indexer_loss"), strict=True)
    assert losses[-1] < losses[0] - 0.2 and not any(idle) and min(indexer_losses) > 0
    assert learning == {name for name, _ in whole.model.named_parameters()}
    bias = expected["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.any() and bias.device == device
    assert_same_bits(continued, expected)
    assert logged(resumed, "loss") == logged(whole, "loss")


@pytest.mark.parametrize("how", ["defaults", "another optimizer", "balance_rate=0", "adapter", "adapter and gate"])
def test_fine_tuning_moves_the_bias_of_a_router_that_trains(how, tmp_path):
    model = patch(tiny("deepseek_v4"))
    gate = model.model.layers[1].mlp.gate
    before = gate.e_score_correction_bias.clone()
    if "adapter" in how:
        peft = pytest.importorskip("peft")
        saved = ["1.mlp.gate"] if "gate" in how else None
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_a_proj"], modules_to_save=saved))
        gate = model.model.layers[1].mlp.gate.modules_to_save["default"] if saved else gate
        model = wrapped
    data = [{"input_ids": ids, "labels": ids, "attention_mask": torch.arange(8) < 5} for ids in batches().flatten(0, 1)]
    keywords, arguments = {"balance_rate": 0} if "=0" in how else {}, {"optim": "sgd"} if "optimizer" in how else {}
    trainer = new_trainer(model, tmp_path, keywords, data, max_steps=1, **arguments)
    trainer.train()
    moved = (gate.e_score_correction_bias.cpu() - before).abs().max()
    assert moved == pytest.approx(0 if how in ("balance_rate=0", "adapter") else 1e-3, abs=1e-6)
    assert logged(trainer, "expert_max_violation")[0][0] > 0
    assert sum(load.counts.sum() for load in trainer._expert_load.values()) == 2 * (4 * 5 * 2)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_an_unpatched_model_is_refused_where_it_would_be_balanced(family, tmp_path):
    model = tiny(family)
    for keywords, arguments in [
        ({}, {}),
        ({}, {"optim": "sgd"}),
        ({"optimizers": (HybridOptimizer(model, LR), None)}, {}),
    ]:
        with pytest.raises(ValueError, match=r"model: expected patch\(model\)"):
            new_trainer(model, tmp_path, keywords, **arguments)
    new_trainer(model, tmp_path, {"balance_rate": 0})
    new_trainer(model, tmp_path, {"optimizers": (HybridOptimizer(model, LR, balance_rate=0), None)})
    new_trainer(model.requires_grad_(False), tmp_path)


@pytest.mark.parametrize(
    ("optimizer", "keywords", "arguments", "message"),
    [
        ("own", {}, {"max_grad_norm": 2.0}, "max_grad_norm: expected the default or the optimizer's own 1.0, got 2.0"),
        ("own", {}, {"learning_rate": 0.5}, "learning_rate: expected"),
        ("own", {}, {"weight_decay": 0.5}, "weight_decay: expected"),
        ("own", {}, {"adam_beta2": 0.5}, "adam_beta1 and adam_beta2: expected"),
        ("own", {}, {"optim": "sgd"}, "optim: expected"),
        ("own", {"balance_rate": 0.5}, {}, "balance_rate: expected"),
        ("own", {"overrides": {"mix": "adamw"}}, {}, "overrides: expected"),
        (None, {"optimizer_cls_and_kwargs": (HybridOptimizer, {"lr": 0.5})}, {}, "learning_rate: expected"),
        (None, {"overrides": {"mix": "adamw"}}, {"optim": "sgd"}, "overrides: expected"),
        (None, {"balance_rate": 0.5}, {}, "balance_rate: expected a model with an nnkit.Router"),
        (None, {"overrides": {"0": None}}, {}, "overrides: expected rules or settings, got None"),
        (None, {}, {"optim_args": "rank=2"}, "optim_args: expected"),
        (None, {"balance_rate": -1.0}, {"optim": "sgd"}, "balance_rate: expected"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(optimizer, keywords, arguments, message, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    own = {"optimizers": (HybridOptimizer(model, LR), None)} if optimizer else {}
    with pytest.raises(ValueError, match=message):
        new_trainer(model, tmp_path, keywords | own, **arguments)


@pytest.mark.parametrize(("flag", "name"), [("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP1")])
def test_wrappers_that_flatten_are_refused(flag, name, tmp_path):
    trainer = new_trainer(new_model(), tmp_path)
    setattr(trainer, flag, True)
    with pytest.raises(ValueError, match=f"expected DDP or FSDP2 for HybridOptimizer, got {name}"):
        trainer.create_optimizer()


def test_fsdp_refuses_a_sparse_table_that_it_would_shard(tmp_path):
    trainer = new_trainer(new_model(), tmp_path, optim="sgd")
    trainer.is_fsdp_enabled = True
    with pytest.raises(ValueError, match=r"engram\.embed: expected sparse=False"):
        trainer.create_optimizer()


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_device(tmp_path):
    class Strict(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            torch.cuda.set_sync_debug_mode("default")

    trainer = new_trainer(new_model(sparse=False), tmp_path, {"callbacks": [Strict()]}, logging_nan_inf_filter=False)
    clip, strict_steps = trainer._clip_grad_norm, []

    def clip_strictly(model):
        # The first step compiles.
        if trainer.state.global_step:
            torch.cuda.set_sync_debug_mode("error")
            strict_steps.append(trainer.state.global_step)
        return clip(model)

    trainer._clip_grad_norm = clip_strictly
    try:
        trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert strict_steps == list(range(1, STEPS))
