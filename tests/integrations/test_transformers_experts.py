"""`experts_implementation="nnkit"` in other MoE models: on nnkit's op where that is exact, else on transformers'."""

import copy
import importlib
import types
import warnings

import pytest
import torch
from torch import nn

import nnkit
from tests.integrations.models import VOCABULARY, assert_close, randomized, tokens, train_step, transformers

importlib.import_module("nnkit.integrations.transformers")
moe = importlib.import_module("transformers.integrations.moe")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0, "n_group": 4}
    | {"topk_group": 2, "q_lora_rank": 8, "kv_lora_rank": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


@pytest.fixture
def calls(monkeypatch):
    seen, op = [], nnkit.ops.moe_experts
    monkeypatch.setattr(nnkit.ops, "moe_experts", lambda *args: seen.append(args) or op(*args))
    return seen


def build(name, device):
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return randomized(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")).to(device)


def assert_same_step(ours, theirs, ids):
    (output, grads), (expected, expected_grads) = train_step(ours, ids), train_step(theirs, ids)
    assert_close((output.logits, grads), (expected.logits, expected_grads))


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_other_models_gain_the_experts(name, device, calls, tmp_path):
    theirs = build(name, device)
    theirs.save_pretrained(tmp_path)
    loaded = type(theirs).from_pretrained(tmp_path, experts_implementation="nnkit").to(device)
    switched = copy.deepcopy(theirs)
    switched.set_experts_implementation("nnkit")
    for ours in (loaded, switched):
        assert_same_step(ours, theirs, tokens(device))
    assert len(calls) == 2


def test_gpt_oss_is_handed_over_with_one_warning(device, calls):
    theirs, ids = build("gpt_oss", device), tokens(device)
    ours = copy.deepcopy(theirs)
    ours.set_experts_implementation("nnkit")
    reason = "GptOssExperts.*have biases, and have transposed weights, and interleave gate and up"
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert_same_step(ours, theirs, ids)
        ours(input_ids=ids)
    assert sum("nnkit" in str(each.message) for each in caught) == 1 and not calls
    with nnkit.use_backend("triton"), pytest.raises(ValueError, match=f"backend 'triton' cannot run {reason}"):
        ours(input_ids=ids)


def experts_of(family="mixtral", name="MixtralExperts", **attributes):
    """The class's gate and flags around weights made here: every model's config names the sizes differently."""
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    experts = nn.Module()
    experts.__class__ = getattr(source, name)
    experts.gate_up_proj = nn.Parameter(torch.randn(8, 32, 32) / 3)
    experts.down_proj = nn.Parameter(torch.randn(8, 32, 16) / 4)
    flags = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    flags |= {"has_post_expert_norm": False, "_is_expert_parallel": False}
    settings = {"num_experts": 8, "act_fn": nn.SiLU(), "limit": 0.8, "swiglu_limit": 0.6, "swiglu_alpha": 1.7}
    for key, value in (flags | settings | attributes).items():
        setattr(experts, key, value)
    experts.config = types.SimpleNamespace(_experts_implementation="nnkit")
    return experts


def routed(device="cpu"):
    return torch.randn(6, 32, device=device), torch.randint(8, (6, 2), device=device), torch.rand(6, 2, device=device)


@pytest.mark.parametrize(
    ("family", "name", "fused"),
    [
        ("deepseek_v4", "DeepseekV4Experts", True),
        ("glm5_next", "Glm5NextTextExperts", True),
        ("hy_v4", "HYV4Experts", True),
        ("hy_v4_vl", "HYV4VLExperts", True),
        ("beam", "BeamExperts", True),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", False),
        ("bailing_hybrid", "BailingHybridExperts", False),
    ],
)
def test_each_gate_is_honoured(family, name, fused, calls):
    experts, inputs = experts_of(family, name), routed()
    with warnings.catch_warnings(action="ignore"):
        assert_close(experts(*inputs), moe.batched_mm_experts_forward(experts, *inputs))
    assert bool(calls) == fused


@pytest.mark.parametrize("name", ["bailing_hybrid", "step3p7"])
@pytest.mark.parametrize(
    ("limits", "activation", "reason"),
    [(None, "silu", ""), ([0], "silu", ""), ([0.5], "silu", "clamp after"), (None, "gelu", "activation is SiLU")],
)
def test_experts_that_clamp_after_the_activation_are_taken_without_a_limit(name, limits, activation, reason, calls):
    source = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    kind = getattr(source, name.title().replace("_", "").replace("3P", "3p") + "Experts")
    if not hasattr(kind.forward, "__wrapped__"):
        pytest.skip("this transformers gives them no choice of implementation")
    sizes = {"num_local_experts": 8, "hidden_size": 32, "moe_intermediate_size": 16, "limit_after_act": True}
    config = types.SimpleNamespace(**sizes, hidden_act=activation, swiglu_limits=limits)
    experts, inputs = randomized(kind(config, 0)), routed()
    config._experts_implementation = "eager"
    expected = experts(*inputs)
    config._experts_implementation = "nnkit"
    with pytest.warns(RuntimeWarning, match=reason) if reason else warnings.catch_warnings(action="error"):
        assert_close(experts(*inputs), expected)
    assert len(calls) == (not reason)


class Wrapped(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"act_fn": nn.GELU()}, "activation is SiLU, got GELU"),
        ({"_apply_gate": lambda gate_up: gate_up[:, :16]}, "_apply_gate is not one"),
        ({"has_gate": False, "up_proj": torch.ones(8, 16, 32)}, "have no gate"),
        ({"has_bias": True, "gate_up_proj_bias": torch.ones(8, 32), "down_proj_bias": torch.ones(8, 32)}, "biases"),
        ({"is_transposed": True, "down_proj": nn.Parameter(torch.ones(8, 16, 32) / 16)}, "transposed"),
        ({"is_concatenated": False}, "interleave"),
        ({"has_post_expert_norm": True, "_apply_post_expert_norm": lambda rows, _: rows.tanh()}, "normalise"),
        ({"down_proj": nn.Parameter(torch.ones(8, 32, 16).as_subclass(Wrapped) / 16)}, "plain weights, got Wrapped"),
    ],
)
def test_what_the_kernels_cannot_do_goes_to_transformers(attributes, reason, calls):
    experts, inputs = experts_of(**attributes), routed()
    with pytest.warns(RuntimeWarning, match=reason):
        assert_close(experts(*inputs), moe.batched_mm_experts_forward(experts, *inputs))
    assert not calls


def test_fp8_experts_go_to_transformers(monkeypatch):
    registry = importlib.import_module("transformers.integrations.finegrained_fp8").ALL_FP8_EXPERTS_FUNCTIONS
    # transformers' own need kernels from the hub.
    for name in ("auto", "grouped_mm"):
        monkeypatch.setitem(registry._global_mapping, name, lambda *arguments: arguments)
    forward, arguments = registry.get_interface("nnkit", None), (nn.Identity(), *routed())
    with pytest.warns(RuntimeWarning, match="no quantised weights"):
        assert forward(*arguments) == arguments
    experts = experts_of(down_proj=nn.Parameter(torch.zeros(8, 32, 16).to(torch.float8_e4m3fn)))
    with nnkit.use_backend("triton"), pytest.raises(ValueError, match=r"no quantised weights, got torch\.float8"):
        experts(*routed())


def test_another_ranks_experts_are_skipped(backend, device):
    experts, (x, indices, weights) = experts_of().to(device), routed(device)
    indices[::2, 0] = 8
    expected = moe.batched_mm_experts_forward(experts, x, indices.clamp(max=7), weights * (indices < 8))
    assert_close(experts(x, indices, weights), expected)


def test_the_output_has_the_inputs_dtype(device):
    experts, inputs = experts_of().to(device), routed(device)
    expected = experts(*inputs)
    with torch.autocast(device.type, torch.bfloat16):
        under_autocast = experts(*inputs)
    for output in (under_autocast, experts.bfloat16()(*inputs)):
        torch.testing.assert_close(output, expected, rtol=0.05, atol=0.2)
