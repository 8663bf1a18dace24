"""Which rule, decay and split HybridOptimizer gives each parameter by default."""

import copy
import fnmatch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn.utils import parametrizations, prune

import nnkit
from nnkit import HybridOptimizer, split_parameters

# Rule, weight decay, and Muon's split or the others' lr_factor.
MATRIX, TABLE, ENGRAM = ("muon", 0.1, None), ("sinkhorn", 0, 1), ("sinkhorn", 0, 5)
DECAYED, PLAIN = ("adamw", 0.1, 1), ("adamw", 0, 1)


def split(rows):
    return "muon", 0.1, rows


def held(optimizer):
    return {name: group for group in optimizer.param_groups for name in group["param_names"]}


def choices(optimizer):
    return {
        name: (group["rule"], group["weight_decay"], group.get("split_rows", group["lr_factor"]))
        for name, group in held(optimizer).items()
    }


def expect(model, patterns, others=MATRIX, **settings):
    """The first pattern that ends a name gives its choice. Each pattern must decide some."""
    optimizer = HybridOptimizer(model, 0.01, **settings)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    assert sorted(map(id, params)) == sorted(id(param) for param in model.parameters() if param.requires_grad)
    found = choices(optimizer)
    deciding = {name: next((p for p in patterns if fnmatch.fnmatchcase(name, "*" + p)), None) for name in found}
    assert found == {name: patterns.get(pattern, others) for name, pattern in deciding.items()}
    assert set(patterns) <= set(deciding.values())
    return optimizer


def tables(model):
    found = set(split_parameters(model)[0])
    return [name for name, param in model.named_parameters() if param in found]


def module(**members):
    made = nn.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def nano_gpt(depth=2, tied=False):
    def block():
        attn = module(c_attn=nn.Linear(8, 24), c_proj=linear(8, 8), n_head=2)
        return module(ln=nn.LayerNorm(8), attn=attn, mlp=nn.Sequential(linear(8, 32), nn.GELU(), linear(32, 8)))

    blocks = nn.ModuleList(block() for _ in range(depth))
    model = module(wte=nn.Embedding(20, 8), wpe=nn.Embedding(20, 8), h=blocks, lm_head=linear(8, 20))
    if tied:
        model.lm_head.weight = model.wte.weight
    return model


NANO_GPT = {"wte.weight": TABLE, "wpe.weight": PLAIN, "bias": PLAIN, "ln.weight": DECAYED}
NANO_GPT |= {"c_attn.weight": split([4, 4, 4, 4, 8])}
UNTIED = NANO_GPT | {"lm_head.weight": TABLE}


def step(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn_like(param)
    optimizer.step()


# Plain torch, and nnkit's layers.


def test_nano_gpt():
    expect(nano_gpt(), UNTIED)
    expect(nano_gpt(tied=True), NANO_GPT)


def test_shared_and_frozen_layers():
    model = nano_gpt()
    model.h[1] = model.h[0]
    model.wte.requires_grad_(False)
    expect(model, {name: choice for name, choice in UNTIED.items() if name != "wte.weight"})
    assert tables(model) == ["lm_head.weight"]


def test_nanochat():
    attn = module(c_k=linear(8, 4), c_q=linear(8, 8), c_v=linear(8, 4), n_head=4, n_kv_head=2)
    model = module(wte=nn.Embedding(20, 8), attn=attn, value_embeds=nn.ModuleDict({"1": nn.Embedding(20, 4)}))
    model.resid_lambdas, model.lm_head = nn.Parameter(torch.ones(2)), linear(8, 32)
    expect(model, {"c_[qk].weight": split(2), "c_v.weight": MATRIX, "lambdas": PLAIN}, others=TABLE)


def test_nnkits_layers():
    engram = {"heads": 1, "row_width": 32, "streams": 2}
    model = module(
        dense=nnkit.Engram(8, 50, conv=True, **engram),
        sparse=nnkit.Engram(8, 50, sparse=True, **engram),
        host=nnkit.Engram(8, 50, sparse=True, storage="host", **engram),
        fp8=nnkit.Engram(8, 50, fp8=True, **engram),
        block=nnkit.MHCBlock(nnkit.MoE(8, 6, 4, 2), 8),
        mhc_head=nnkit.MHCHead(8),
        mlp=nn.Sequential(linear(8, 24), nnkit.SwiGLU(), nnkit.Int4Linear(12, 8)),
        attn=module(q_proj=nnkit.Int4Linear(8, 8), k_proj=linear(8, 8), head_dim=4),
    )
    patterns = {".embed.weight": ENGRAM, "wkv.weight": split(8), "gate.weight_*": DECAYED, "conv.*": DECAYED}
    patterns |= {"gate_up_proj": split(6), "base": PLAIN, "scale": PLAIN, "mlp.0.weight": split(12)}
    expect(model, patterns | {"k_proj.weight": split(4)})


def test_torchs_attention():
    model = module(layer=nn.TransformerDecoderLayer(8, 2, 16), cross=nn.MultiheadAttention(8, 4, kdim=6, vdim=6))
    patterns = {"in_proj_weight": split([4, 4, 4, 4, 8]), "[qk]_proj_weight": split(2)}
    expect(model, patterns | {"bias": PLAIN, "norm?.weight": DECAYED})


def test_a_convnet_and_a_vit():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv1d(4, 4, 3), nn.PReLU(4))
    expect(module(body=body, fc=nn.Linear(4, 10)), {"bias": PLAIN, "3.weight": PLAIN}, others=DECAYED)
    # Its heads are together wider than the model.
    attn = module(to_qkv=linear(8, 36), fc=linear(12, 8), heads=2)
    vit = module(cls_token=nn.Parameter(torch.ones(1, 2, 8)), pos_embed=nn.Parameter(torch.ones(1, 5, 8)))
    vit.blocks = nn.ModuleList([attn])
    expect(vit, {"to_qkv.weight": split([6, 6, 6, 6, 12]), "fc.weight": MATRIX}, others=PLAIN)


def test_a_fused_weight_moves_as_its_parts_do(device):
    parts = module(wq=linear(8, 8), wk=linear(8, 4), wv=linear(8, 4), n_heads=4).to(device, torch.float64)
    fused = module(wqkv=linear(8, 16), n_heads=4, n_kv_heads=2).to(device, torch.float64)
    fused.wqkv.weight.data = torch.cat([param.detach() for param in parts.parameters()])
    step(HybridOptimizer(parts, 0.01, max_grad_norm=None))
    fused.wqkv.weight.grad = torch.cat([param.grad for param in parts.parameters()])
    HybridOptimizer(fused, 0.01, max_grad_norm=None).step()
    torch.testing.assert_close(fused.wqkv.weight, torch.cat(list(parts.parameters())))


def test_parametrizations():
    model = nano_gpt(1)
    parametrizations.weight_norm(model.wte)
    parametrizations.spectral_norm(model.h[0].attn.c_attn)
    prune.identity(model.lm_head, "weight")
    model.conv = parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    before = copy.deepcopy(model.state_dict())
    patterns = {"wte.*original1": TABLE, "lm_head.weight_orig": TABLE, "conv.*original1": DECAYED}
    patterns |= {"c_attn.*original": NANO_GPT["c_attn.weight"], "original0": PLAIN}
    expect(model, patterns | {"wpe.weight": PLAIN, "bias": PLAIN, "ln.weight": DECAYED})
    assert tables(model) == ["wte.parametrizations.weight.original1", "lm_head.weight_orig"]
    # Reading a spectrally normalised weight would advance its power iteration.
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_empty_and_thin_parameters_step(device, dtype):
    shapes = {"a": (0,), "b": (0, 4), "c": (0, 4, 4), "d": (), "e": (1, 4), "f": (4, 1)}
    model = module(**{name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}).to(device, dtype)
    step(expect(model, {}, others=PLAIN))
    assert all(param.all() for param in model.parameters())


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_parameters_that_no_rule_takes_are_named():
    with pytest.raises(ValueError, match=r"parameter late.weight: .* lazy"):
        HybridOptimizer(module(late=nn.LazyLinear(4)), 0.01)
    with pytest.raises(TypeError, match=r"parameter wave.weight: expected dtype .* torch.complex64"):
        HybridOptimizer(module(wave=nn.Linear(4, 4, dtype=torch.complex64)), 0.01)
    with pytest.raises(ValueError, match="model: expected a parameter to train"):
        HybridOptimizer(nano_gpt().requires_grad_(False), 0.01)


def test_wrappers_change_nothing():
    model = nano_gpt()
    model.engram, model.moe = nnkit.Engram(8, 50, heads=1, row_width=4), nnkit.MoE(8, 6, 4, 2)
    model.gated = nn.Sequential(linear(8, 24), nnkit.SwiGLU())

    def described(model):
        optimizer = HybridOptimizer(model, 0.01, overrides={"h.0.mlp": "adamw", nn.LayerNorm: {"lr_factor": 2}})
        step(optimizer)
        return optimizer.state_dict()["param_groups"], str(optimizer), list(optimizer.expert_load)

    expected, found = described(model), list(map(id, split_parameters(model)[0]))
    apply_activation_checkpointing(model, check_fn=lambda each: each in model.h)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for wrapped in (model, torch.compile(nn.parallel.DistributedDataParallel(torch.compile(model)))):
            assert described(wrapped) == expected
            assert list(map(id, split_parameters(wrapped)[0])) == found
    finally:
        dist.destroy_process_group()
    model.wpe, model.lm_head = torch.compile(model.wpe), torch.compile(model.lm_head)
    apply_activation_checkpointing(model, check_fn=lambda each: isinstance(each, nn.Linear | nnkit.SwiGLU))
    assert described(model) == expected


def test_split_takes_only_the_weight_of_a_table():
    model = nano_gpt()
    model.wte.noise = nn.Parameter(torch.ones(20, 8))
    assert tables(model) == ["wte.weight", "lm_head.weight"]


# transformers, at full width on the meta device.


def built(name, **settings):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**settings))


LM = {"embed_tokens.weight": TABLE, "lm_head.weight": TABLE, "norm.weight": DECAYED}
TWO = {"num_hidden_layers": 2}
GQA = TWO | {"num_key_value_heads": 8}
BERT = {"word_embeddings.weight": TABLE, "embeddings.weight": PLAIN, "bias": PLAIN, "Norm.weight": DECAYED}
BERT |= {"query.weight": split(64), "key.weight": split(64)}
MODELS = {
    "LlamaForCausalLM": (GQA, LM | {".[qk]_proj.weight": split(128)}),
    "LlamaForSequenceClassification": (
        GQA,
        {"tokens.weight": TABLE, "norm.weight": DECAYED, "score.weight": DECAYED, ".[qk]_proj.weight": split(128)},
    ),
    "DeepseekV3ForCausalLM": (
        TWO | {"first_k_dense_replace": 1},
        LM | {"q_b_proj.weight": split(192), "kv_b_proj.weight": split(128), "gate_up_proj": split(2048)},
    ),
    "Phi3ForCausalLM": (GQA, LM | {"qkv_proj.weight": split([96] * 40 + [768]), "gate_up_proj.weight": split(8192)}),
    "GPTNeoXForCausalLM": (
        TWO,
        {"embed_in.weight": TABLE, "norm.weight": DECAYED, "bias": PLAIN, "query_key_value.weight": split(96)}
        | {"layers.*": MATRIX, "weight": TABLE},
    ),
    # Here and in gpt-oss the parts lie in columns.
    "GPT2LMHeadModel": (TWO, {"wte.weight": TABLE, "wpe.weight": PLAIN, "bias": PLAIN, "ln_?.weight": DECAYED}),
    "GptOssForCausalLM": (TWO, LM | {"bias": PLAIN, "sinks": PLAIN, ".[qk]_proj.weight": split(64)}),
    "MambaForCausalLM": (
        TWO,
        {"embeddings.weight": TABLE, "norm*": DECAYED, "conv1d.weight": DECAYED, "bias": PLAIN, "A_log": PLAIN}
        | {".D": PLAIN},
    ),
    "BertForMaskedLM": (TWO, BERT),
    "BertForSequenceClassification": (TWO, BERT | {"classifier.weight": DECAYED}),
    "T5ForConditionalGeneration": (
        {"num_layers": 1},
        {"shared.weight": TABLE, "norm.weight": DECAYED, "bias.weight": PLAIN, ".[qk].weight": split(64)},
    ),
    "Gemma3ForConditionalGeneration": (
        {"text_config": TWO, "vision_config": TWO},
        {"tokens.weight": TABLE, "norm*.weight": DECAYED, "patch_embedding.weight": DECAYED, "bias": PLAIN}
        | {"embedding.weight": PLAIN, "probe": PLAIN, "in_proj_weight": split([64] * 24 + [768])}
        | {"vision_tower*.[qk]_proj.weight": split(64), ".[qk]_proj.weight": split(256)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_models(name):
    settings, patterns = MODELS[name]
    expect(built(name, **settings), patterns)


@pytest.mark.parametrize("patched", [False, True])
def test_deepseek_v4(patched):
    from tests.integrations.models import deepseek_v4

    model = deepseek_v4(o_lora_rank=6, moe_intermediate_size=12)
    if patched:
        nnkit.integrations.transformers.patch(model)
    patterns = {"indexer.q_b_proj.weight": split(8), "q_b_proj.weight": split(16), "o_a_proj.weight": split(6)}
    patterns |= dict.fromkeys(("sinks", "position_bias", "base", "scale"), PLAIN)
    expect(model, LM | patterns | {"gate_up_proj": split(12)})


def test_further_embeddings_of_the_tokens_are_tables():
    model = built("LlamaForCausalLM", **GQA)
    model.per_layer, model.task = nn.Embedding(32000, 2), nn.Embedding(10, 2)
    expect(model, LM | {".[qk]_proj.weight": split(128), "per_layer.weight": TABLE, "task.weight": PLAIN})
    assert tables(model) == ["model.embed_tokens.weight", "lm_head.weight"]


# PEFT.

LORA = {"q_proj.lora_[AB].default.weight": MATRIX}
COPY = ".modules_to_save.default.weight"
ADAPTERS = {
    "tables": ({"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True}, LORA),
    # With this rank, lm_head's second factor has the head's own shape.
    "full_rank": ({"target_modules": ["q_proj", "lm_head"], "r": 16}, LORA),
    "copies": (
        {"modules_to_save": ["embed_tokens", "lm_head", "model.norm", "k_proj"]},
        LORA | {"k_proj" + COPY: split(4), "norm" + COPY: DECAYED, COPY: TABLE},
    ),
    "tokens": ({"trainable_token_indices": [1, 2, 3]}, LORA | {"tokens_delta.default": PLAIN}),
}


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_lora(name):
    peft = pytest.importorskip("peft")
    settings, patterns = ADAPTERS[name]
    model = peft.get_peft_model(llama(), peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    found = choices(expect(model, patterns, others=PLAIN))
    assert tables(model) == [name for name, choice in found.items() if choice == TABLE]

    # Thawed, the layers inside the adapters are what they were.
    thawed = choices(HybridOptimizer(model.requires_grad_(True), 0.01))
    assert tables(model) == [name for name, choice in thawed.items() if choice == TABLE]
    for wrapper in ("base_model.model.", "token_adapter.", "base_layer.", "original_module."):
        thawed = {name.replace(wrapper, ""): choice for name, choice in thawed.items()}
    assert choices(HybridOptimizer(llama(), 0.01)).items() <= thawed.items()


def test_prompt_tuning():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    expect(model, {"embedding.weight": PLAIN})
    assert tables(model) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_experts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = peft.get_peft_model(module(moe=nnkit.MoE(8, 6, 4, 2)), config)
    expect(model, {"lora_[AB].default.weight": MATRIX})
    expect(model.requires_grad_(True), {"gate_up_proj": split(6)})
