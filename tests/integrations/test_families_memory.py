"""Qwen4's n-gram memory: its barriers, its cache, and the settings that are not Engram's."""

import inspect

import pytest
import torch

import nnkit
from tests.integrations.families import EOS, assert_same_step, pair
from tests.integrations.models import assert_close, tokens


@pytest.mark.parametrize("settings", [{}, {"ngram_size": 5, "eos_token_id": [EOS, 3]}])
def test_no_ngram_reaches_past_an_end_of_sequence(device, settings):
    ids = tokens(device, length=20)
    ids[0, [0, 5, 6, 8, 19]] = EOS
    assert_same_step(*pair("qwen4_exp", device, **settings), ids)


def test_packed_sequences_equal_each_alone(device):
    ours, theirs = (model.model.layers[0].ple for model in pair("qwen4_exp", device))
    if "kwargs" not in inspect.signature(theirs.forward).parameters:
        pytest.skip("this transformers does not pass seq_idx to the memory")
    ids, x = tokens(device, batch=1), torch.randn(1, 12, 64, device=device)
    alone = [theirs(*parts, None) for parts in zip(x.split(7, 1), ids.split(7, 1), strict=True)]
    assert_close(ours(x, ids, None, seq_idx=(torch.arange(12, device=device)[None] // 7).int()), torch.cat(alone, 1))


def test_a_cache_can_be_rolled_back(device):
    """Prompt lookup guesses tokens in the very first call, and takes them back."""
    ids = tokens(device, batch=1, length=4).repeat(1, 3)
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.eval() for model in pair("qwen4_exp", device))
    try:
        expected = theirs.generate(ids, prompt_lookup_num_tokens=3, **settings)
    except ValueError as error:
        pytest.skip(str(error))
    assert_close(ours.generate(ids, prompt_lookup_num_tokens=3, **settings).logits, expected.logits)


def test_another_convolution_is_left_to_transformers(device, monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())
    with pytest.warns(RuntimeWarning, match="has 4 taps, got 3"):
        models = pair("qwen4_exp", device, ple_conv_kernel_size=3)
    assert_same_step(*models, tokens(device))
