"""`generate` draws from the distribution that transformers' own would, and keeps the rest of its behaviour."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from nnkit.integrations.transformers import generate  # noqa: E402
from tests.selection.test_sample import check_frequencies  # noqa: E402

VOCABULARY = 24


@pytest.fixture
def model(device):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, pad_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config).to(device).eval()


@pytest.fixture
def prompts(device):
    return torch.randint(3, VOCABULARY, (4, 3), device=device)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.7},
        {"top_k": 9, "min_p": 0.2, "repetition_penalty": 3.0},
        {"temperature": 0.6, "typical_p": 0.5, "renormalize_logits": True},
    ],
    ids=str,
)
def test_draws_follow_transformers_scores(model, prompts, settings):
    model.generation_config.update(do_sample=True, max_new_tokens=1, **settings)
    theirs = model.generate(prompts[:1], return_dict_in_generate=True, output_scores=True, output_logits=True)
    sequences, draw = generate(model, prompts[:1], num_return_sequences=3000, top_logprobs=2)
    ids, chances, own = sequences[:, -1], theirs.scores[0][0].softmax(-1), theirs.logits[0][0].log_softmax(-1)
    check_frequencies(ids, chances.cpu())
    torch.testing.assert_close(draw.logprobs[:, 0], chances[ids].log())
    torch.testing.assert_close(draw.model_logprobs[:, 0], own[ids])
    torch.testing.assert_close((draw.top_logprobs[0, 0], draw.top_ids[0, 0]), tuple(own.topk(2)))


def test_greedy_search_is_transformers_own(model, prompts):
    settings = {"max_new_tokens": 6, "no_repeat_ngram_size": 2, "attention_mask": torch.ones_like(prompts)}
    assert torch.equal(generate(model, input_ids=prompts, **settings), model.generate(prompts, **settings))


def test_embeddings_can_stand_for_the_prompt(model, prompts):
    settings = {"inputs_embeds": model.get_input_embeddings()(prompts), "max_new_tokens": 3}
    sequences, draw = generate(model, top_logprobs=0, **settings)
    assert torch.equal(sequences, model.generate(**settings)) and torch.equal(draw.ids, sequences)


def test_logprobs_are_the_models_until_a_row_stops(backend, model, prompts):
    settings = {"do_sample": True, "max_new_tokens": 7, "eos_token_id": list(range(1, 7)), "top_logprobs": 0}
    output, draw = generate(model, prompts, seeds=torch.arange(4), return_dict_in_generate=True, **settings)
    new = output.sequences[:, 3:]
    ends = ((new >= 1) & (new < 7)).long()
    going = ends.cumsum(1) == ends
    expected = model(output.sequences).logits[:, 2:-1].log_softmax(-1).gather(-1, new[..., None])[..., 0]
    assert torch.equal(draw.ids, new) and not going.all()
    torch.testing.assert_close(draw.model_logprobs, expected * going)


def test_a_seeded_request_ignores_its_batch_and_padding(model, prompts):
    settings, seeds = {"do_sample": True, "max_new_tokens": 8, "eos_token_id": None}, torch.arange(4)
    mask = torch.ones_like(prompts)
    mask[2, 0] = 0
    together = generate(model, prompts, attention_mask=mask, seeds=seeds, **settings)
    assert torch.equal(generate(model, prompts[2:3, 1:], seeds=seeds[2:3], **settings)[0], together[2, 1:])
    assert not torch.equal(generate(model, prompts, attention_mask=mask, seeds=seeds + 4, **settings), together)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "seeds": torch.arange(4)}], ids=["greedy", "seeded"])
def test_torchs_random_numbers_are_left_alone(model, prompts, settings, device):
    torch.manual_seed(0)
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    generate(model, prompts, max_new_tokens=2, repetition_penalty=1.2, top_logprobs=1, **settings)
    assert torch.equal(torch.rand(3, device=device), expected)


def test_streamers_and_stop_strings_work(model, prompts):
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + at): at for at in range(VOCABULARY)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    settings = {"max_new_tokens": 6, "eos_token_id": None, "tokenizer": tokenizer}
    whole = tokenizer.decode(model.generate(prompts[:1], **settings)[0])
    settings["stop_strings"], streamer = whole[3:5], transformers.TextIteratorStreamer(tokenizer, timeout=1)
    stopped = generate(model, prompts[:1], streamer=streamer, **settings)
    assert torch.equal(stopped, model.generate(prompts[:1], **settings))
    assert "".join(streamer) == tokenizer.decode(stopped[0]) != whole


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"output_scores": True, "return_dict_in_generate": True}, "^output_scores"),
        ({"seeds": torch.arange(4), "do_sample": True, "num_return_sequences": 2}, "^seeds"),
        ({"seeds": [1, 2, 3, 4]}, "^seeds"),
        ({"top_logprobs": VOCABULARY + 1}, "^top_logprobs"),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused(model, prompts, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(model, prompts, max_new_tokens=2, **settings)
