"""A patched V4's attention: padding, packing, the indexer's learning, the cache, and the calls that it hands over."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nnkit
from tests.integrations.models import assert_close, deepseek_v4, randomized, tiny, tokens, train_step, transformers

patch = nnkit.integrations.transformers.patch
SKIPS_PADDING = pytest.importorskip("nnkit.integrations.transformers._v4_cache").SKIPS_PADDING

LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
    "partial_rotary_factor": 0.5,
    "index_topk": 2,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
PACKED = torch.cat([torch.arange(5), torch.arange(7)]).unsqueeze(0)


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def built(device, **settings):
    plain = randomized(deepseek_v4(**LAYERS | settings)).to(device)
    return patch(copy.deepcopy(plain)), plain


@pytest.fixture
def pair(device):
    return built(device)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("use_cache", [False, None])
def test_each_packed_document_is_as_if_alone(pair, device, padded, use_cache):
    """Against the unpatched model. A 0 is a token of padding."""
    rows = [[0, 0, 14, 1, 0, 9], [3, 13, 8, 0, 0, 0]] if padded else [[14, 1, 9], [3, 21]]
    positions = torch.stack([torch.cat([torch.arange(max(size, 1)) for size in row]) for row in rows]).to(device)
    real = torch.tensor([[size > 0 for size in row for _ in range(max(size, 1))] for row in rows], device=device)
    ids, (ours, theirs) = tokens(device, *real.shape), pair
    mask = real.long() if padded else None
    found = ours(ids, attention_mask=mask, position_ids=positions, use_cache=use_cache).logits[real]
    documents = ids[real].split([size for row in rows for size in row if size])
    expected = torch.cat([theirs(each.unsqueeze(0)).logits[0] for each in documents])
    assert_close(found, expected)
    upstream = torch.randn_like(found) / len(found)
    torch.autograd.backward([found, expected], [upstream] * 2)
    for (name, param), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert param.grad.any(), name
        if ".indexer." not in name:
            assert_close(param.grad, other.grad)


@torch.no_grad()
def test_padding_is_skipped_wherever_it_is(pair, device):
    ids, mask = tokens(device, 4, 17), torch.ones(4, 17, dtype=torch.bool, device=device)
    mask[0, :3] = mask[1, -5:] = mask[2, 6:8] = mask[3] = False
    found = pair[0](ids, attention_mask=mask).logits
    for row in range(3):
        assert_close(found[row, mask[row]], pair[1](ids[row, mask[row]].unsqueeze(0)).logits[0])
    assert found.isfinite().all()
    # Ids that count the padding start no document there.
    counting = torch.arange(17, device=device).unsqueeze(0)
    changed = ids.clone()
    changed[:, 0] = 0
    before, after = (pair[0](each, attention_mask=mask, position_ids=counting).logits for each in (ids, changed))
    assert not torch.allclose(before[2, -1], after[2, -1])


class Shapes(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {getattr(result, "shape", ())}
        return result


def test_nothing_is_length_by_length(device):
    ids, squares = tokens(device, 1, 37), []
    for model in (patch(tiny("deepseek_v4", device)), tiny("deepseek_v4", device)):
        with Shapes() as shapes:
            model(ids, attention_mask=torch.ones_like(ids), labels=ids)
        squares.append(any(tuple(shape).count(37) > 1 for shape in shapes.seen))
    assert squares == [False, True]


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_the_indexer_learns_as_in_compressed_attention(device, checkpointing):
    class InPlace(nnkit.CompressedAttention):
        def forward(self, hidden_states, **_):
            return super().forward(hidden_states), None

    ours, theirs = built(device, rope_scaling=dict(YARN), max_position_embeddings=4096)
    layer, ids = InPlace.from_config(theirs.config, 1, device=device), tokens(device, 2, 19)
    layer.load_state_dict(theirs.model.layers[1].self_attn.state_dict())
    theirs.model.layers[1].self_attn = layer
    if checkpointing:
        ours.gradient_checkpointing_enable(checkpointing)
    assert_close(train_step(ours, ids)[1], train_step(theirs, ids)[1])
    assert_close([each.self_attn.indexer_loss for each in ours.model.layers], [None, layer.indexer_loss, None])
    assert layer.indexer_loss > 0


def test_a_sequence_without_entries_leaves_no_parameter_out(pair, device):
    """DDP would wait for it."""
    assert len(train_step(pair[0], tokens(device, 1, 2))[1]) == len(list(pair[0].parameters()))


def test_adapters_train_and_a_frozen_indexer_has_no_loss(pair, device, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr("nnkit.modules._indexer._losses", None)
    targets, results, ids = r".*self_attn\.(compressor\.)?(q_._proj|kv_proj|gate_proj|o_b_proj)", [], tokens(device)
    for model in pair:
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        output, grads = train_step(adapted, ids)
        results.append((output.logits, grads))
    assert_close(*results)


def test_the_model_compiles_whole_with_padding_and_packing(device):
    torch.compiler.reset()
    layer = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    model, ids = built(device, **layer)[0], tokens(device)
    call = {"position_ids": PACKED.to(device), "attention_mask": ids % 5 > 0}
    expected = copy.deepcopy(train_step(model, ids, **call)[1])
    model.compile(backend="eager", fullgraph=True)
    assert_close(train_step(model, ids, **call)[1], expected)


@pytest.mark.parametrize(("beams", "padding", "length"), [(1, 0, 15), (1, 5, 15), (2, 0, 8), (2, 3, 14), (1, 0, 3)])
def test_generation_agrees_after_our_prefill(pair, device, monkeypatch, beams, padding, length):
    ids, prefills, attend = tokens(device, length=length), [], nnkit.ops.sparse_attention
    monkeypatch.setattr(nnkit.ops, "sparse_attention", lambda *args, **kw: prefills.append(1) or attend(*args, **kw))
    ids[0, :padding] = 0
    settings = {"attention_mask": (ids != 0).long(), "max_new_tokens": 7, "do_sample": False, "num_beams": beams}
    ours, theirs = (
        model.eval().generate(ids, return_dict_in_generate=True, output_logits=True, **settings) for model in pair
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)
    assert len(prefills) == (3 if SKIPS_PADDING or not padding else 0)


@torch.no_grad()
def test_a_cache_continues_unless_it_cannot_hold_the_batch(pair, device):
    ids, mask = tokens(device, length=20), torch.ones(2, 20, dtype=torch.long, device=device)
    ours, theirs = (model.eval() for model in pair)

    def continued(model, **first):
        cache = next(each for each in model(ids[:, :12], **first).values() if isinstance(each, transformers.Cache))
        return model(ids[:, 12:], attention_mask=mask, past_key_values=cache).logits

    assert_close(continued(ours), theirs(ids).logits[:, 12:])
    with pytest.raises(ValueError, match="filled from packed position_ids"):
        continued(ours, position_ids=PACKED.to(device))
    mask[0, :3] = 0
    with contextlib.nullcontext() if SKIPS_PADDING else pytest.warns(RuntimeWarning, match="compresses padding"):
        assert_close(*(continued(model, attention_mask=mask[:, :12]) for model in pair))
    if not SKIPS_PADDING:
        with torch.enable_grad(), pytest.raises(ValueError, match="cache: pass use_cache=True"):
            continued(ours, attention_mask=mask[:, :12])


def own_mask(device):
    mask = torch.full((2, 1, 12, 12), -torch.inf, device=device).triu(1)
    counts = torch.arange(13, device=device).expand(2, -1)
    return {"attention_mask": {"sliding_attention": mask, "compression": counts} if SKIPS_PADDING else mask}


def scaled_rope():
    main = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    return {"rope_parameters": {"main": main, "compress": main | YARN}, "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("settings", "call", "reason"),
    [
        ({}, lambda _: {"output_attentions": True}, "output_attentions"),
        ({}, own_mask, "attention_mask"),
        ({"attention_dropout": 0.5}, lambda _: {}, "attention_dropout"),
        (scaled_rope(), lambda _: {}, "rope"),
    ],
)
def test_what_transformers_must_run_is_right_and_not_silent(device, settings, call, reason):
    (ours, theirs), ids = built(device, **settings), tokens(device)

    def step(model, **more):
        torch.manual_seed(0)
        output, grads = train_step(model, ids, **call(device), **more)
        return dict(output), grads

    with pytest.warns(RuntimeWarning, match=f"{reason}.*the indexer does not learn"):
        assert_close(step(ours), step(theirs))
    with pytest.raises(ValueError, match=f"position_ids: expected one document.*{reason}"):
        step(ours, position_ids=PACKED.to(device))


@torch.no_grad()
def test_positions_may_count_the_padding_on_the_left(pair, device):
    model, ids, columns = pair[0], tokens(device, 1, 20), torch.arange(20, device=device)[None]
    mask, alone, cache = columns >= 3, pair[1](ids[:, 3:]).logits, transformers.DynamicCache(config=pair[0].config)
    assert_close(model(ids, mask, columns).logits[:, 3:], alone)
    if SKIPS_PADDING:
        model(ids[:, :12], mask[:, :12], columns[:, :12], cache)
        assert_close(model(ids[:, 12:], mask, columns[:, 12:], cache).logits, alone[:, 9:])


def test_dense_attention_sees_every_entry_and_trains_the_indexer(device):
    (ours, plain), ids = built(device), tokens(device, 2, 19)
    ours.model.layers[1].self_attn.dense = True
    plain.model.layers[1].self_attn.compressor.indexer.index_topk = 19
    output, grads = train_step(ours, ids)
    assert_close(output.logits, plain(ids).logits)
    assert all(grads[name].any() for name, _ in ours.named_parameters())
    with pytest.raises(ValueError, match="dense: expected False where output_attentions"):
        ours(ids, output_attentions=True)


@pytest.mark.parametrize("counted", [{}, {"num_items_in_batch": 50}])
def test_the_loss_in_chunks_is_the_same(device, monkeypatch, counted):
    monkeypatch.setattr("nnkit.integrations.transformers._v4_loss._AT_ONCE", 250)
    labels, logits, results = tokens(device), torch.randn(2, 12, 50, device=device, requires_grad=True), []
    labels[0, :7] = -100
    for model in (patch(tiny("deepseek_v4")), tiny("deepseek_v4")):
        loss = model.loss_function(logits, labels, 50, **counted)
        results.append((loss, *torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*results)
    model.loss_function = own = functools.partial(model.loss_function)
    assert patch(model).loss_function is own


def test_transformers_still_takes_the_base_model_for_its_own(tmp_path):
    plain, ours = tiny("deepseek_v4").model, patch(tiny("deepseek_v4").model)
    for name, model in (("plain", plain), ("ours", ours)):
        model.set_experts_implementation("batched_mm")
        assert model.get_experts_implementation() == {"": "batched_mm"}
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()
