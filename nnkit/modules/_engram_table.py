"""Engram's table of rows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit._checks import FP8
from nnkit._shards import first_row, is_distributed, local_part, normal_
from nnkit._torch import disable_compile, tensor_slots
from nnkit.functional.engram.lookup import SCALE_GROUP
from nnkit.modules._host_memory import can_pin, host_empty, pin
from nnkit.modules._layer import Layer
from nnkit.modules._projection import INIT_STD
from nnkit.ops.engram.fetch import Fetch
from nnkit.ops.engram.lookup import engram_lookup, host_lookup

# This batch's and the next one's.
_MAX_PREFETCHES = 2
_INIT_PIECE = 2**24
# A fresh FP8 table's scales are 2⁻⁸, which puts its codes in the middle of their range.
_INIT_EXPONENT = -8


def _empty(shape: torch.Size | tuple[int, ...], dtype: torch.dtype, device: torch.device, on_host: bool) -> Tensor:
    if on_host and device.type != "meta":
        return host_empty(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


class EngramTable(Layer):
    """`weight` [num_rows, row_width]. With `on_host` it follows the model's dtype, but stays in CPU memory.

    With `fp8`, it is a buffer that keeps its dtype, beside the E8M0 bytes `scale` [num_rows, row_width/32].
    """

    _constant_names = ("weight", "scale")
    weight: Tensor
    scale: Tensor | None

    def __init__(
        self,
        num_rows: int,
        row_width: int,
        sparse: bool,
        on_host: bool,
        fp8: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)
        self.num_rows, self.row_width, self.sparse, self.on_host, self.fp8 = num_rows, row_width, sparse, on_host, fp8
        self._fetches: list[Fetch] = []
        device = torch.get_default_device() if device is None else torch.device(device)
        weight = _empty((num_rows, row_width), FP8 if fp8 else dtype or torch.get_default_dtype(), device, on_host)
        if fp8:
            self.register_buffer("weight", weight)
            self.register_buffer("scale", _empty((num_rows, row_width // SCALE_GROUP), torch.uint8, device, on_host))
        else:
            self.weight, self.scale = nn.Parameter(weight), None
        self.reset_parameters()

    def _initialise(self) -> None:
        if self.scale is not None:
            local_part(self.scale).fill_(127 + _INIT_EXPONENT)
            _fill_in_pieces(self.weight, INIT_STD * 2.0**-_INIT_EXPONENT)
        elif self.on_host and self.weight.numel() > _INIT_PIECE:
            _fill_in_pieces(self.weight, INIT_STD)
        else:
            normal_(self.weight, INIT_STD)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            # An empty tensor shows what `fn` does, without sending it a table that the device cannot hold.
            target = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            dtype = tensor.dtype if self.fp8 else target.dtype
            device = torch.device("cpu") if self.on_host and not target.is_meta else target.device
            if (dtype, device) == (tensor.dtype, tensor.device):
                return tensor.share_memory_() if target.is_cpu and target.is_shared() else tensor
            if tensor.is_sparse:
                return tensor.to(device, dtype)
            if is_distributed(tensor):
                return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            converted = _empty(tensor.shape, dtype, device, self.on_host)
            return converted if tensor.is_meta else converted.copy_(tensor)

        self._fetches.clear()
        return super()._apply(convert if self.on_host or self.fp8 else fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        weight, scale, errors = state_dict.get(prefix + "weight"), state_dict.get(prefix + "scale"), arguments[-1]
        if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
            scale = state_dict[prefix + "scale"] = scale.view(torch.uint8)
        # torch would cast codes and scales by value, without a word.
        if isinstance(weight, Tensor) and (weight.dtype == FP8) != self.fp8:
            errors.append(f"{prefix}weight: expected a table for a layer with fp8={self.fp8}, got {weight.dtype}")
        elif self.fp8 and isinstance(scale, Tensor) and scale.dtype != torch.uint8:
            errors.append(f"{prefix}scale: expected E8M0 or its bytes, got {scale.dtype}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"_fetches": []}
        # torch pickles an FP8 tensor, but only `torch.load` can read one back.
        if self.fp8 and type(self.weight) is Tensor:
            state["_buffers"] = tensor_slots(self)[1] | {"weight": self.weight.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Tables pickled by the first release have none of these.
        super().__setstate__(state if "fp8" in state else state | {"fp8": False, "scale": None, "_fetches": []})
        if self.fp8 and self.weight.dtype == torch.uint8:
            self.weight = self.weight.view(FP8)
        if type(self) is EngramTable and self.sparse and not self.fp8:
            self.__class__ = SparseTable
        for tensor in self._tensors() if self.on_host else ():
            if tensor.is_cpu and not tensor.is_shared() and not can_pin(tensor):
                tensor.data = host_empty(tensor.shape, tensor.dtype).copy_(tensor.detach())

    def _tensors(self) -> list[Tensor]:
        return [self.weight] if self.scale is None else [self.weight, self.scale]

    def _start_fetch(self, rows: Tensor) -> Fetch:
        for tensor in self._tensors():
            pin(tensor, rows.device)
        return Fetch(rows.unsqueeze(-1), self.weight, self.scale)

    def prefetch(self, rows: Tensor) -> None:
        if rows.device.type == "cuda" and self.weight.is_cpu:
            self._prefetch(rows)

    @disable_compile
    def _prefetch(self, rows: Tensor) -> None:
        fetch = self._start_fetch(rows)
        # An earlier copy for the same buffer may be of ids that it no longer holds.
        others = [each for each in self._fetches if each.rows_stamp != fetch.rows_stamp]
        self._fetches = [*others, fetch][-_MAX_PREFETCHES:]

    @disable_compile
    def _fetched(self, rows: Tensor) -> Tensor:
        ids = rows.unsqueeze(-1)
        self._fetches = [each for each in self._fetches if each.is_current(self.weight, self.scale)]
        fetch = next((each for each in self._fetches if each.has_same_tensor(ids)), None)
        fetch = fetch or next((each for each in self._fetches if each.has_same_ids(ids)), None)
        self._fetches = [each for each in self._fetches if each is not fetch]
        return (fetch or self._start_fetch(rows)).result(ids, self.weight, self.sparse)

    def _allow_wide_gradient(self) -> None:
        """On a CPU torch cannot add sparse float16 tensors, so such a gradient comes in float32."""
        if self.sparse and self.weight.dtype == torch.float16 and self.weight.is_cpu and self.weight.is_leaf:
            self.weight.grad_dtype = None

    def forward(self, rows: Tensor) -> Tensor:
        """The rows' contents [..., row_width], on the device of their ids [...]. FP8 comes out as bfloat16."""
        self._allow_wide_gradient()
        if rows.device.type == "cuda" and self.weight.is_cpu:
            return self._fetched(rows)
        lookup = host_lookup if self.on_host else engram_lookup
        return lookup(rows.unsqueeze(-1), self.weight, self.scale, self.sparse)

    def extra_repr(self) -> str:
        return f"{self.num_rows}, {self.row_width}, sparse={self.sparse}, on_host={self.on_host}, fp8={self.fp8}"


class SparseTable(EngramTable, nn.EmbeddingBag):  # type: ignore[misc]
    """DistributedDataParallel expects a sparse gradient only from an `nn.Embedding` or an `nn.EmbeddingBag`.

    This is the second, because models initialise, group and quantise whatever is the first as a table of tokens.
    """

    padding_idx, max_norm, norm_type, scale_grad_by_freq = None, None, 2.0, False
    mode, include_last_offset = "sum", False
    num_embeddings = property(lambda self: self.num_rows)
    embedding_dim = property(lambda self: self.row_width)


def _fill_in_pieces(table: Tensor, std: float) -> None:
    """Normal values. torch draws them on one thread of a CPU, and not at all in FP8."""
    if table.is_meta:
        return
    pieces = local_part(table).detach().split(max(_INIT_PIECE // table.shape[1], 1))
    first_seed = int(torch.randint(2**62, (), device="cpu")) + first_row(table)

    def fill(index: int) -> None:
        piece, generator = pieces[index], torch.Generator(table.device).manual_seed(first_seed + index)
        with torch.inference_mode(piece.is_inference()):
            if piece.dtype == torch.float32:
                piece.normal_(std=std, generator=generator)
            else:
                piece.copy_(torch.empty_like(piece, dtype=torch.float32).normal_(std=std, generator=generator))

    if table.is_cpu:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, range(len(pieces))))
    else:
        for index in range(len(pieces)):
            fill(index)
