"""The map that merges a tokenizer's near-duplicate tokens ahead of Engram's hash."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnkit import _checks as check

# DeepSeek shields a lone space from stripping with this private-use character, so its map reads it as a space.
_SPACE = "\ue000"


def compressed_token_map(tokenizer: Any, *, vocab_size: int | None = None) -> Tensor:
    """The `token_map` of `NgramHash` for a tokenizer: int64 [len(tokenizer)], on the CPU, as DeepSeek derives it.

    Tokens share a compressed id if their texts differ only in case, accents, Unicode form or whitespace, such as
    "The" and " the". Compressed ids are numbered by first appearance.

    `tokenizer` is a fast tokenizer of transformers, or a `tokenizers.Tokenizer`. For a model whose embedding is
    longer than its tokenizer, `vocab_size` extends the map. The extra ids get 0, because a new compressed id would
    change the hash's multipliers, and so every row.
    """
    backend = _backend_of(tokenizer)
    # Not the number of tokens, since ids may have gaps.
    known = max(backend.get_vocab(with_added_tokens=True).values(), default=-1) + 1
    if known == 0:
        raise ValueError("tokenizer: expected at least 1 token, got an empty vocabulary")
    if vocab_size is not None:
        check.integer("vocab_size", vocab_size, low=known)

    normalize = _normalizer()
    texts = (backend.decode([token], skip_special_tokens=False) for token in range(known))
    # Parts of UTF-8 characters all decode to U+FFFD, so only their vocabulary strings tell them apart.
    keys = [backend.id_to_token(i) if "\ufffd" in text else normalize(text) or text for i, text in enumerate(texts)]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    padding = [0] * (0 if vocab_size is None else vocab_size - known)
    return torch.tensor([numbers[key] for key in keys] + padding, dtype=torch.int64, device="cpu")


def _backend_of(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    # Whoever holds such a tokenizer has imported the package, so a wrong argument never needs it.
    tokenizers = sys.modules.get("tokenizers")
    if tokenizers is None or not isinstance(backend, tokenizers.Tokenizer):
        expected = "a fast tokenizer of transformers or a tokenizers.Tokenizer"
        raise TypeError(f"tokenizer: expected {expected}, got {type(tokenizer).__name__}")
    return backend


def _normalizer() -> Callable[[str], str]:
    # Not Python's unicodedata: its tables and its rules for case differ, and one token more or less moves every row.
    import tokenizers

    steps: Any = tokenizers.normalizers
    blanks = steps.Replace(tokenizers.Regex("[ \t\r\n]+"), " ")
    fold = steps.Sequence([steps.NFKC(), steps.NFD(), steps.StripAccents(), steps.Lowercase(), blanks])
    strip = steps.Strip()

    def normalize(text: str) -> str:
        folded = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded).replace(_SPACE, " ")

    return normalize
