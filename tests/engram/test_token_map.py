"""The compressed token map, on a small tokenizer and on GPT-2's."""

import subprocess
import sys
import unicodedata

import pytest
import torch

import nnkit
from nnkit.modules.token_map import compressed_token_map

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

GPT2 = "openai-community/gpt2"
# Tokens in the order of their ids, and their compressed ids.
TOKENS = {
    "The": 0,
    "cafe": 1,
    " the": 0,
    "CAFÉ\n": 1,
    "ｔｈｅ": 0,
    " ": 2,
    "\t\r\n": 2,
    "\ue000": 2,
    "a \n b": 3,
    "a b": 3,
    "ab": 4,
    # Nothing is left of these three, so each keeps its own text.
    "\u0301": 5,
    "\u0300": 6,
    "\x0c": 7,
    "A\ufffd": 8,
    "a\ufffd": 9,
    # No space is cleaned up ahead of punctuation.
    "a .": 10,
    "a.": 11,
}


@pytest.fixture
def small():
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({token: i for i, token in enumerate(TOKENS)}, "The"))


@pytest.fixture(scope="module")
def gpt2():
    # In a process of its own, whose time limit also covers a network that never answers.
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download({GPT2!r}, 'tokenizer.json', etag_timeout=5))"
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        pytest.skip(f"{GPT2} could not be downloaded within 20 s")
    if done.returncode:
        pytest.skip(f"{GPT2} could not be downloaded: {done.stderr.splitlines()[-1]}")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=done.stdout.splitlines()[-1])


def test_worked_values(small):
    with torch.device("meta"):
        token_map = compressed_token_map(small)
    assert token_map.dtype == torch.int64 and token_map.tolist() == list(TOKENS.values())


def test_added_and_special_tokens_count(small):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=small)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(["THE"])
    assert compressed_token_map(tokenizer).tolist() == [*TOKENS.values(), 12, 13, 0]


def test_ids_with_gaps_are_all_covered():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "A": 3}, "a"))
    assert compressed_token_map(tokenizer).tolist() == [0, 1, 1, 0]


def test_padding_the_vocabulary_moves_no_row(small):
    hashers = [
        nnkit.NgramHash(size, 100, token_map=compressed_token_map(small, vocab_size=size)) for size in (len(TOKENS), 32)
    ]
    ids = torch.arange(32).unsqueeze(0)
    assert torch.equal(hashers[0](ids[:, : len(TOKENS)]), hashers[1](ids)[:, :, : len(TOKENS)])


def test_bad_arguments_are_refused(small):
    for wrong in (GPT2, None, {"a": 0}):
        with pytest.raises(TypeError, match=r"^tokenizer: expected a fast tokenizer"):
            compressed_token_map(wrong)
    with pytest.raises(ValueError, match=r"^tokenizer: expected at least 1 token"):
        compressed_token_map(tokenizers.Tokenizer(tokenizers.models.BPE()))
    for size in (len(TOKENS) - 1, 32.0):
        with pytest.raises((ValueError, TypeError), match=r"^vocab_size: expected"):
            compressed_token_map(small, vocab_size=size)


def test_gpt2(gpt2):
    token_map = compressed_token_map(gpt2)
    assert token_map.shape == (len(gpt2),) == (50257,)

    def compressed(*texts):
        return {token_map[gpt2.encode(text)].item() for text in texts}

    assert len(compressed("The", " the", "THE", " The")) == len(compressed(" café", " Cafe")) == 1
    assert len(compressed(" ", "\n", "\n\n", "\t")) == 1
    assert len(compressed("the", "then", " ", "<|endoftext|>")) == 4

    # Python's own Unicode tables agree with those of `tokenizers` on this vocabulary.
    def key(token):
        text = gpt2.backend_tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:
            return gpt2.convert_ids_to_tokens(token)
        bare = "".join(c for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c)[0] != "M").lower()
        return " " if bare and not bare.strip(" \t\r\n") else bare.strip() or text

    numbers = {}
    assert token_map.tolist() == [numbers.setdefault(key(token), len(numbers)) for token in range(len(gpt2))]
