"""What a retrofitted model computes, and what `retrofit` refuses."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import nnkit
from tests.integrations.retrofit.models import (
    FAMILIES,
    PARTS,
    SMALL,
    additions,
    assert_close,
    build,
    left_padding,
    retrofit,
    tokens,
    trained,
    transformers,
)


@pytest.mark.parametrize(
    ("kind", "parts"), [*((kind, "both") for kind in FAMILIES), *(("llama", p) for p in PARTS)][1:]
)
def test_outputs_start_unchanged(kind, parts, device):
    model, ids, mask = build(kind).to(device), tokens().to(device), left_padding(0, 2).to(device)
    model.set_attn_implementation("eager")
    asked = {"attention_mask": mask, "output_hidden_states": True, "output_attentions": True}
    expected, before = model(ids, **asked), dict(model.named_parameters())
    assert retrofit(model, **SMALL | PARTS[parts]) is model

    output = model(ids, **asked)
    for ours, theirs in zip(
        (output.logits, *output.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    ):
        assert_close(ours[mask.bool()], theirs[mask.bool()])
    assert_close(output.attentions[-1][0], expected.attentions[-1][0])
    assert {name: id(each) for name, each in model.named_parameters()} == {
        name: id(each) for name, each in (before | additions(model)).items()
    }
    blocks, engrams = (sum(isinstance(each, of) for each in model.modules()) for of in (nnkit.MHCBlock, nnkit.Engram))
    assert blocks == (0 if parts == "Engram alone" else 4)
    assert engrams == len(PARTS[parts].get("engram_layers", [1]))
    assert not any(each.training for each in model.modules())


def test_a_16_bit_model_keeps_its_logits_and_float32_mixing(device):
    model, ids = build().to(device, torch.bfloat16), tokens().to(device)
    expected = model(ids).logits
    torch.testing.assert_close(retrofit(model, **SMALL)(ids).logits, expected, atol=0.1, rtol=0)
    assert {each.dtype for name, each in additions(model).items() if ".mhc." in name} == {torch.float32}


def test_it_is_the_stack_of_nnkits_own_modules():
    model, ids = trained(**PARTS["two Engrams"]), tokens()
    decoder = model.model
    x = decoder.embed_tokens(ids)
    arguments = {"position_embeddings": decoder.rotary_emb(x, torch.arange(8)[None]), "attention_mask": None}
    x, (second, first) = nnkit.MHCExpand(3)(x), decoder.ngram_hash(ids)
    for layer, rows in zip(decoder.layers, (first, second), strict=True):
        around_attention, around_mlp = layer.mhc.layers
        x = layer.engram(x, rows)
        x = around_attention(x, lambda y, layer=layer: layer.self_attn(layer.input_layernorm(y), **arguments)[0])
        x = around_mlp(x, lambda y, layer=layer: layer.mlp(layer.post_attention_layernorm(y)))
    assert_close(model(ids).logits, model.lm_head(decoder.norm(x.mean(-2))))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_neither_later_tokens_nor_padding_nor_other_documents_leak(kind, device):
    model, ids = trained(kind).to(device), tokens().to(device)
    head, tail = model(ids[:, :3]).logits, model(ids[:, 3:]).logits
    assert_close(model(ids).logits[:, :3], head)

    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    assert_close(model(ids, position_ids=positions, use_cache=False).logits, torch.cat([head, tail], 1))
    # With positions that run on, only the mask tells Engram where the padding ends.
    running = torch.arange(-3, 5, device=device).clamp(min=0 if kind == "gpt2" else -3)[None]
    padded = model(ids, attention_mask=left_padding(3, 3).to(device), position_ids=running)
    assert_close(padded.logits[:, 3:], tail)


def test_the_decoder_takes_positional_arguments_and_returns_tuples():
    model, ids, mask = trained(), tokens(), left_padding(0, 3)
    expected = model(ids, attention_mask=mask, output_hidden_states=True)
    last, _, states = model.model(ids, mask, output_hidden_states=True, return_dict=False)
    assert_close((model.lm_head(last), states), (expected.logits, expected.hidden_states))


def gradients(model, ids):
    model.zero_grad()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        # Two passes before one backward, so that a replay would show the other's rows.
        loss = sum(model(each, labels=each, use_cache=False).loss for each in ids.split(1))
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters()}, sum(saved)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_memory_and_keeps_the_gradients(reentrant, device):
    model, ids = trained().to(device).train(), tokens().to(device)
    expected, kept = gradients(model, ids)
    assert all(each.any() for each in expected.values())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed, fewer = gradients(model, ids)
    assert_close(checkpointed, expected)
    assert fewer < kept / 5


def test_it_compiles_whole_and_runs_under_autocast(device):
    model, ids = trained(streams=2).to(device), tokens().to(device)
    expected = model(ids).logits
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(ids).logits, expected)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(model(ids).logits.float(), expected, atol=0.2, rtol=0)


def test_copies_are_their_own_and_a_shared_config_is_left_alone():
    plain, ids = build(), tokens()
    model = retrofit(transformers.LlamaForCausalLM(plain.config), **SMALL)
    assert type(plain.config) is transformers.LlamaConfig and not hasattr(plain.config, "retrofit")
    assert all(each.config is model.config for each in model.modules() if hasattr(each, "config"))

    model = trained()
    expected, copies = model(ids).logits, (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for param in model.parameters():
        param.data.zero_()
    for each in copies:
        assert_close(each(ids).logits, expected)


def test_new_tokens_can_be_added():
    model, ids = trained(**PARTS["two Engrams"]), tokens()
    expected = model(ids).logits
    model.resize_token_embeddings(40, mean_resizing=False)
    assert_close(model(ids).logits[..., :32], expected)
    assert model(ids + 8).logits.isfinite().all()


def test_accelerates_hooks_run_the_new_forward():
    hooks = pytest.importorskip("accelerate.hooks")
    model, ids = build(), tokens()
    for module in (model.model, *model.model.layers):
        hooks.add_hook_to_module(module, hooks.ModelHook())
    retrofit(model, **SMALL)(ids, labels=ids).loss.backward()
    assert all(each.grad is not None for each in additions(model).values())


def test_only_engram_needs_ids_and_positions():
    ids, square = tokens(), torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
    model = trained(engram_layers=())
    embedded = model.get_input_embeddings()(ids)
    assert_close(model(inputs_embeds=embedded, attention_mask=square).logits, model(ids).logits)

    model = trained()
    assert_close(model(ids, attention_mask=square, position_ids=torch.arange(8)[None]).logits, model(ids).logits)
    with pytest.raises(ValueError, match="input_ids: expected token ids"):
        model(inputs_embeds=embedded)
    for packing in ({"attention_mask": square}, {"cu_seq_lens_q": torch.tensor([0, 3, 8])}):
        with pytest.raises(ValueError, match="position_ids: expected them"):
            model(ids, **packing)
    with pytest.raises(ValueError, match="retrofit: expected a call from the layer's model"):
        model.model.layers[0](embedded)
    del model.model.layers[1]
    with pytest.raises(ValueError, match="num_hidden_layers of 2"):
        model(ids)


class DropsOut(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return torch.nn.functional.dropout(super().forward(hidden_states, **kwargs), 0.1, self.training)


def with_last_layer(**attributes):
    model = build()
    for name, value in attributes.items():
        setattr(model.model.layers[-1], name, value)
    return model


def with_attributes(**attributes):
    model = build()
    vars(model).update(attributes)
    return model


REFUSED = {
    "scaled residuals": (lambda: build("granite", residual_multiplier=0.99), {}, "only compute x"),
    "returns a tuple": (lambda: build("gpt_neo", attention_types=[[["global"], 2]]), {}, "only compute x"),
    "its own dropout": (lambda: with_last_layer(__class__=DropsOut), {}, "only compute x"),
    "parallel": (lambda: build("gpt_neox"), {}, "expected layers like those of"),
    "another forward": (lambda: with_last_layer(forward=lambda x, **_: x), {}, "got one set on the module"),
    "no head": (lambda: build().model, {}, "expected a causal language model"),
    "not transformers'": (lambda: torch.nn.Linear(1, 1), {}, "expected a causal language model"),
    "remote code": (lambda: with_attributes(is_remote_code=lambda: True), {}, "which is remote code"),
    "offloaded": (lambda: with_attributes(hf_device_map={"model": 0, "lm_head": "cpu"}), {}, "offloads some"),
    "twice": (trained, {}, "retrofitted already"),
    "no streams": (build, {"streams": 0}, "streams: expected at least 1"),
    "nothing": (build, {"streams": None, "engram_layers": ()}, "nothing to add"),
    "a bare layer": (build, {"engram_layers": 1}, "engram_layers: expected a sequence"),
    "past the end": (build, {"engram_layers": (2,)}, "engram_layers: expected 0 to 1"),
    "repeated": (build, {"engram_layers": (1, 1)}, "engram_layers: expected distinct"),
    "a short map": (build, {"token_map": [0, 1]}, r"token_map: expected shape \[32\]"),
    "no width": (build, {"row_width": 0}, "row_width: expected at least 1"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_model_is_unchanged(case):
    def outline():
        return [(name, type(each), id(getattr(each, "config", None))) for name, each in model.named_modules()]

    make, settings, message = REFUSED[case]
    model = make()
    before = outline()
    with pytest.raises((TypeError, ValueError), match=message):
        retrofit(model, **SMALL | settings)
    assert outline() == before


@pytest.mark.parametrize(("kind", "count"), [("llama", 4), ("qwen3", 4), ("gemma2", 0)])
def test_only_norms_like_llamas_are_fused_and_only_without_hooks(kind, count):
    model, seen = retrofit(build(kind), **SMALL), []
    with mock.patch("torch.nn.functional.rms_norm", wraps=torch.nn.functional.rms_norm) as fused:
        expected = model(ids := tokens()).logits
        assert fused.call_count == count
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: seen.append(1))
        assert_close(model(ids).logits, expected)
    assert seen == [1] and fused.call_count == max(2 * count - 1, 0)
