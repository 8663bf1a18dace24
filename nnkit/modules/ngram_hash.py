"""From token ids to the rows of Engram's tables."""

import math
from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._torch import tensor_slots
from nnkit.functional.engram.hash import DEAD, MAX_ROWS
from nnkit.modules._layer import Layer
from nnkit.modules.engram_cache import EngramCache, advance_cache, blank_cache, check_cache
from nnkit.ops.engram.hash import engram_rows

_SEED_PER_LAYER = 10007
_USUAL_PAD_ID = 2


class NgramHash(Layer):
    """Hashes the n-grams that end at each token, of orders 2 to `max_ngram`, as DeepSeek-V4.1 does.

    `layers` lists the zero-based model layers that have an Engram. Each of them gives every order and
    head its own prime number of rows, at least `table_size`; `num_rows` holds each layer's total.
    `token_map` [vocab_size] merges ids ahead of the hash. `pad_id` fills an n-gram that is cut short.

    All buffers hold integers, so `dtype` changes nothing.
    """

    # From version 2 on, a state dict without `padding` was saved under the usual pad_id.
    _version = 2
    _constant_names = ("multipliers", "vocab_sizes", "offsets", "token_map", "padding")
    multipliers: Tensor
    vocab_sizes: Tensor
    offsets: Tensor
    token_map: Tensor | None
    padding: Tensor | None

    def __init__(
        self,
        vocab_size: int,
        table_size: int,
        *,
        layers: Sequence[int] = (1,),
        max_ngram: int = 3,
        heads: int = 8,
        pad_id: int = _USUAL_PAD_ID,
        token_map: Tensor | Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("vocab_size", vocab_size)
        check.integer("table_size", table_size, high=MAX_ROWS)
        _check_layers(layers)
        check.integer("max_ngram", max_ngram, low=2)
        check.integer("heads", heads)
        check.integer("pad_id", pad_id, low=0, high=vocab_size - 1)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self.vocab_size, self.table_size, self.layers = vocab_size, table_size, tuple(layers)
        self.max_ngram, self.heads, self.pad_id = max_ngram, heads, pad_id

        # Kept outside the buffers too, which lose their values on the meta device.
        self._initial_map = None if token_map is None else _as_token_map(token_map, vocab_size)
        columns = (max_ngram - 1) * heads
        self._primes = np.array(_primes_from(table_size, len(layers) * columns)).reshape(len(layers), columns)
        self.num_rows: tuple[int, ...] = tuple(self._primes.sum(1).tolist())
        if max(self.num_rows) > MAX_ROWS:
            raise ValueError(
                f"table_size: expected at most 2³¹ rows in all {columns} columns, got {max(self.num_rows)}"
            )

        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        self.register_buffer("multipliers", empty(len(layers), max_ngram, dtype=torch.int64))
        self.register_buffer("vocab_sizes", empty(len(layers), max_ngram - 1, heads))
        self.register_buffer("offsets", empty(len(layers), columns))
        self.register_buffer("token_map", None if token_map is None else empty(vocab_size, dtype=torch.int64))
        # It only records pad_id. torch.distributed.checkpoint fails on a key that a checkpoint lacks, so not always.
        self.register_buffer("padding", None if pad_id == _USUAL_PAD_ID else empty(1, dtype=torch.int64))
        self.reset_parameters()

    def _initialise(self) -> None:
        """Derive the buffers from the settings. No random state is read."""
        distinct_ids = self.vocab_size
        if self.token_map is not None and self._initial_map is not None:
            self.token_map.copy_(torch.from_numpy(self._initial_map))
            distinct_ids = int(self._initial_map.max()) + 1
        # The bound keeps every product of an id and a multiplier within int64.
        bound = max(1, (2**63 - 1) // distinct_ids // 2)
        draws = [
            np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=self.max_ngram) for layer in self.layers
        ]
        self.multipliers.copy_(torch.from_numpy(2 * np.stack(draws) + 1))
        self.vocab_sizes.copy_(torch.from_numpy(self._primes.reshape(self.vocab_sizes.shape)))
        self.offsets.copy_(torch.from_numpy(self._primes.cumsum(1) - self._primes))
        if self.padding is not None:
            self.padding.fill_(self.pad_id)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        sizes, offsets, padding = (_values(state_dict, prefix + name) for name in ("vocab_sizes", "offsets", "padding"))
        known = sizes is not None and metadata.get("version", 1) >= 2
        pad_id = padding.item() if padding is not None else _USUAL_PAD_ID if known else self.pad_id
        errors = arguments[-1]
        if pad_id != self.pad_id:
            errors.append(f"{prefix}padding: expected a state saved with pad_id={self.pad_id}, got pad_id={pad_id}")
        elif sizes is not None and self._is_of_another_table_size(sizes.flatten().tolist()):
            expected = f"a state saved with table_size={self.table_size}"
            errors.append(f"{prefix}vocab_sizes: expected {expected}, got columns from {sizes.min()} rows up")
        else:
            if sizes is not None and padding is None and self.padding is not None:
                state_dict[prefix + "padding"] = torch.tensor(
                    [pad_id], device=state_dict[prefix + "vocab_sizes"].device
                )
            faults = len(errors)
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
            if sizes is not None and offsets is not None and len(errors) == faults:
                # A user may have laid out columns of their own.
                self.num_rows = tuple((sizes.flatten(1).long() + offsets.long()).amax(1).tolist())

    def _is_of_another_table_size(self, sizes: list[int]) -> bool:
        own = self._primes.flatten().tolist()
        return len(sizes) == len(own) and sizes != own and sizes == _primes_from(int(sizes[0]), len(sizes))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "padding" not in tensor_slots(self)[1]:
            usual = self.pad_id == _USUAL_PAD_ID
            self.register_buffer("padding", None if usual else self.multipliers.new_tensor([self.pad_id]))

    def new_cache(self, *batch_shape: int) -> EngramCache:
        """The history of sequences that have not begun."""
        return blank_cache(batch_shape, self.max_ngram - 1, 1, DEAD, torch.int64, self.multipliers.device)

    def forward(
        self,
        input_ids: Tensor,
        *,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: EngramCache | None = None,
    ) -> Tensor:
        """int32 rows [len(layers), ..., S, (max_ngram - 1)·heads] for input_ids [..., S].

        An n-gram stops at a token whose bool `mask` [..., S] is False, and wherever `document_ids`
        [..., S] changes. With a `cache`, the ids continue those of earlier calls.
        """
        device = self.multipliers.device
        check.tensor("input_ids", input_ids, (...,), dtypes=check.INDICES, device=device)
        if cache is not None:
            check_cache(cache, input_ids.shape[:-1], self.max_ngram - 1, 1, torch.int64, device)
        constants = (self.multipliers, self.vocab_sizes, self.offsets, self.vocab_size, self.pad_id, self.token_map)
        rows, history = engram_rows(input_ids, *constants, mask, document_ids, *(cache or (None, None)))
        if cache is not None and history is not None:
            advance_cache(cache, history, document_ids)
        return rows

    def extra_repr(self) -> str:
        names = ("vocab_size", "table_size", "layers", "max_ngram", "heads", "pad_id", "num_rows")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _values(state_dict: dict[str, Any], key: str) -> Tensor | None:
    tensor = state_dict.get(key)
    return tensor.cpu() if isinstance(tensor, Tensor) and not tensor.is_meta else None


def _check_layers(layers: Sequence[int]) -> None:
    if not isinstance(layers, Sequence):
        raise TypeError(f"layers: expected a sequence of layer numbers, got {type(layers).__name__}")
    for layer in layers:
        check.integer("layers", layer, low=0)
    if len(layers) == 0 or len(set(layers)) != len(layers):
        raise ValueError(f"layers: expected one or more distinct layer numbers, got {layers}")


def _as_token_map(token_map: Tensor | Sequence[int], vocab_size: int) -> np.ndarray:
    if isinstance(token_map, Tensor) and (token_map.is_meta or token_map.is_floating_point()):
        raise TypeError(f"token_map: expected integers with values, got {token_map.dtype} on {token_map.device}")
    ids = np.asarray(token_map.cpu() if isinstance(token_map, Tensor) else token_map)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"token_map: expected integers, got {ids.dtype}")
    if ids.shape != (vocab_size,):
        raise ValueError(f"token_map: expected shape [{vocab_size}], got {list(ids.shape)}")
    if ids.min() < 0:
        raise ValueError(f"token_map: expected ids of at least 0, got {ids.min()}")
    return ids.astype(np.int64)


def _primes_from(start: int, how_many: int) -> list[int]:
    primes = (n for n in count(max(start, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return list(islice(primes, how_many))
