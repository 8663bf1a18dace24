"""Decoding with transformers' caches agrees with running the whole sequence again."""

import copy

import pytest
import torch

from tests.integrations.retrofit.models import (
    FAMILIES,
    PARTS,
    assert_close,
    build,
    cache_of,
    left_padding,
    tokens,
    trained,
    transformers,
)

GREEDY = {"max_new_tokens": 5, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled": {"do_sample": True, "num_return_sequences": 2},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "static beams": {"cache_implementation": "static", "disable_compile": True, "num_beams": 2},
    "chunked": {"prefill_chunk_size": 3},
}
CASES = [
    *((kind, "both", search) for kind in list(FAMILIES)[1:] for search in ("beams", "static")),
    *(("llama", "two Engrams", search) for search in SEARCHES),
    *(("llama", parts, "greedy") for parts in ("mHC alone", "Engram alone")),
]


def generated(model, ids, **settings):
    torch.manual_seed(0)
    output = model.generate(ids, **GREEDY | settings)
    return output.sequences, output.logits


@pytest.mark.parametrize(("kind", "parts", "search"), CASES)
def test_generate_agrees_with_no_cache(kind, parts, search, device):
    model, ids = trained(kind, **PARTS[parts]).to(device), tokens().to(device)
    settings = SEARCHES[search] | {"attention_mask": left_padding(0, 7).to(device)}
    uncached = {"use_cache": False, "cache_implementation": None, "prefill_chunk_size": None}
    expected = generated(model, ids, **settings | uncached)
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    # transformers may keep a static cache for the second call.
    for _ in range(2):
        assert_close(generated(model, ids, **settings), expected)
    assert widths[-4:] == [1] * 4


def test_rejected_drafts_leave_no_trace():
    model, ids = trained(), tokens(1)
    expected = generated(model, ids)
    assert_close(generated(model, ids, assistant_model=build()), expected)
    assert_close(generated(model, ids, assistant_model=trained()), expected)


@pytest.mark.parametrize("cache", ["its own", "empty", "static", "ring"])
@pytest.mark.parametrize("pieces", [(1,) * 8, (5, 3), (1, 3, 4)])
@torch.no_grad()
def test_any_chunking_agrees_with_one_pass(cache, pieces, device):
    model = trained("mistral" if cache == "ring" else "llama", max_ngram=5).to(device)
    ids = tokens().to(device)
    expected, found = model(ids).logits, []
    cache = {"its own": None, "empty": transformers.DynamicCache()}.get(
        cache, transformers.StaticCache(model.config, 8)
    )
    for piece in ids.split(pieces, 1):
        output = model(piece, past_key_values=cache)
        found.append(output.logits)
        cache = cache_of(output)
    assert_close(torch.cat(found, 1), expected)


@torch.no_grad()
def test_a_cache_can_be_copied_cropped_selected_and_reset():
    model, ids = trained(), tokens()
    expected, cache = model(ids).logits, cache_of(model(ids[:, :6]))
    assert_close(model(ids[:, 6:], past_key_values=copy.deepcopy(cache)).logits, expected[:, 6:])
    cache.crop(-2)
    cache.batch_select_indices(torch.tensor([1]))
    assert_close(model(ids[1:, 4:], past_key_values=cache).logits, expected[1:, 4:])

    static = transformers.StaticCache(model.config, 8)
    model(ids.flip(1), past_key_values=static)
    static.reset()
    assert_close(model(ids, past_key_values=static).logits, expected)


@torch.no_grad()
def test_a_static_decoding_step_compiles_once():
    model, ids = trained(streams=2), tokens()
    expected, cache = model(ids).logits, transformers.StaticCache(model.config, 8)
    model(ids[:, :5], past_key_values=cache)
    graphs = []
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    found = [step(ids[:, at, None].clone(), past_key_values=cache).logits for at in range(5, 8)]
    assert_close(torch.cat(found, 1), expected[:, 5:])
    assert len(graphs) == 1


@pytest.mark.parametrize("chunk", [None, 4])
def test_generate_takes_a_compiled_forward(chunk):
    """With chunks it allocates the cache early, and the ring is then made outside the graph."""
    torch.compiler.reset()
    model, ids = trained(streams=None), tokens()
    expected = model.generate(ids, max_new_tokens=2)
    model.forward = torch.compile(model.forward, fullgraph=chunk is None, backend="eager")
    assert torch.equal(
        model.generate(ids, max_new_tokens=2, cache_implementation="static", prefill_chunk_size=chunk), expected
    )


@torch.no_grad()
def test_a_cache_without_the_ids_is_refused_and_unchanged():
    model, plain, ids = trained(), build(), tokens()
    for cache in (transformers.DynamicCache(), transformers.StaticCache(plain.config, 16)):
        plain(ids, past_key_values=cache)
        with pytest.raises(ValueError, match=r"cache: expected one that this model filled.*0 ids for its 8 tokens"):
            model(ids, past_key_values=cache)
        assert (len(cache), cache.get_seq_length()) == (2, 8)
    cache = transformers.DynamicCache()
    cache.offloading = True
    with pytest.raises(ValueError, match="cache: expected one without offloading"):
        model(ids, past_key_values=cache)
    with pytest.raises(TypeError, match="cache: expected a DynamicCache or a StaticCache"):
        model(ids, past_key_values=[])
