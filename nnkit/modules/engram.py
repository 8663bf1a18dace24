"""Engram: a memory of n-grams that is looked up by token ids and gated into the streams."""

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit.functional.engram.hash import MAX_ROWS
from nnkit.functional.engram.lookup import SCALE_GROUP
from nnkit.modules._engram_table import EngramTable, SparseTable
from nnkit.modules._projection import Projection
from nnkit.modules._short_conv import ShortConv
from nnkit.modules.engram_cache import EngramCache, blank_cache, check_cache
from nnkit.modules.engram_gate import EngramGate


class Engram(nn.Module):
    """Adds what its table holds for each token's n-grams to the streams x [..., streams, hidden_size].

    `embed` holds the rows, `wkv` projects a token's rows to a key per stream and one value, and `gate`
    weighs that value. With `conv=True`, the gated value w enters as w + SiLU(conv(RMSNorm(w))).

    `num_rows`, `max_ngram` and `heads` are those of the `NgramHash` that makes the row ids.
    `sparse=True` gives the table a sparse gradient, and `storage="host"` keeps it in pinned CPU memory.
    `fp8=True` makes it a frozen FP8 table with a scale per 32 values, as DeepSeek-V4.1 ships.
    With `init="identity"` the value starts at 0, so the layer starts by returning x.
    """

    def __init__(
        self,
        hidden_size: int,
        num_rows: int,
        *,
        max_ngram: int = 3,
        heads: int = 8,
        row_width: int = 64,
        streams: int = 4,
        conv: bool = False,
        sparse: bool = False,
        storage: str = "device",
        init: str = "normal",
        fp8: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("hidden_size", hidden_size)
        check.integer("num_rows", num_rows, high=MAX_ROWS)
        check.integer("max_ngram", max_ngram, low=2)
        check.integer("heads", heads)
        check.integer("row_width", row_width)
        check.integer("streams", streams)
        check.flag("conv", conv)
        check.flag("sparse", sparse)
        check.choice("storage", storage, ("device", "host"))
        check.choice("init", init, ("normal", "identity"))
        check.flag("fp8", fp8)
        if fp8 and row_width % SCALE_GROUP:
            raise ValueError(f"row_width: expected a multiple of {SCALE_GROUP} with fp8=True, got {row_width}")
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self.hidden_size, self.num_rows, self.max_ngram, self.heads = hidden_size, num_rows, max_ngram, heads
        self.row_width, self.streams, self.storage, self.init = row_width, streams, storage, init
        self.columns = (max_ngram - 1) * heads

        table = SparseTable if sparse and not fp8 else EngramTable
        self.embed = table(num_rows, row_width, sparse, storage == "host", fp8, device, dtype)
        zero_outputs = hidden_size if init == "identity" else 0
        self.wkv = Projection(
            self.columns * row_width, (streams + 1) * hidden_size, device, dtype, zero_outputs=zero_outputs
        )
        self.gate = EngramGate(hidden_size, streams=streams, device=device, dtype=dtype)
        self.conv = ShortConv(hidden_size, streams, max_ngram, device, dtype) if conv else None

    def reset_parameters(self) -> None:
        for part in (self.embed, self.wkv, self.gate, self.conv):
            if part is not None:
                part.reset_parameters()

    def new_cache(self, *batch_shape: int) -> EngramCache:
        """The convolution's history for sequences that have not begun. Without `conv` it is empty."""
        positions, features, dtype, device = self._history_layout()
        return blank_cache(batch_shape, positions, features, 0, dtype, device)

    def _history_layout(self) -> tuple[int, int, torch.dtype, torch.device]:
        positions, weight = 0 if self.conv is None else self.conv.reach, self.gate.weight_hidden
        return positions, self.streams * self.hidden_size, compute_dtype(weight), weight.device

    def prefetch(self, rows: Tensor) -> None:
        """Start copying these rows of a host table to the GPU, while the layers before this one run.

        The next forward with equal `rows` uses the copy, unless the table has changed. Up to two copies
        can wait. A table that is on the device needs none, and then this does nothing.
        """
        check.tensor("rows", rows, (..., self.columns), dtypes=check.INDICES, device=self.gate.weight_hidden.device)
        if isinstance(self.embed, EngramTable):
            self.embed.prefetch(rows)

    def forward(
        self,
        x: Tensor,
        rows: Tensor,
        *,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: EngramCache | None = None,
    ) -> Tensor:
        """`rows` [..., (max_ngram - 1)·heads] is this layer's part of the `NgramHash` result.

        A token whose bool `mask` [...] is False passes through unchanged. The convolution runs along
        the last leading dimension, stops wherever `document_ids` [...] changes, and continues from `cache`.
        """
        # A hook may yet fetch offloaded parameters, and then the gate checks the device.
        weight = self.gate.weight_hidden
        check.tensor("x", x, (..., self.streams, self.hidden_size), device=None if weight.is_meta else weight.device)
        tokens = x.shape[:-2]
        if self.conv is not None and len(tokens) == 0:
            raise ValueError(f"x: expected a sequence dimension for the convolution, got shape {list(x.shape)}")
        check.tensor("rows", rows, (*tokens, self.columns), dtypes=check.INDICES, device=x.device)
        if mask is not None:
            check.tensor("mask", mask, tokens, dtypes=(torch.bool,), device=x.device)
        if document_ids is not None:
            check.tensor("document_ids", document_ids, tokens, dtypes=check.INDICES, device=x.device)
        if cache is not None:
            check_cache(cache, tokens[:-1], *self._history_layout())

        found = self.embed(rows).flatten(-2)
        kv = self.wkv(found.to(self.wkv.weight.dtype) if getattr(self.embed, "fp8", False) else found)
        if self.conv is None:
            return self.gate(x, kv, mask=mask)
        return self.conv(x, kv, self.gate, mask, document_ids, cache)

    def extra_repr(self) -> str:
        names = ("hidden_size", "num_rows", "max_ngram", "heads", "row_width", "streams", "storage", "init")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
