"""The k largest values of long rows."""

import math

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._checks import require

# The first index of a row that holds a NaN, where that does not raise.
NAN_MARK = 0x3F3F3F3F


def check_topk(
    input: Tensor,
    topk: int,
    sorted: bool,
    begin: Tensor | None,
    end: Tensor | None,
    indices_type: torch.dtype,
    sorted_index: bool,
    hint: None,
    output_idx: Tensor | None,
    output_idx_offset: Tensor | None,
    idx_oob_fill_value: int,
    value_oob_fill_value: float,
    return_value: bool,
    abort_when_nan_found: bool,
) -> None:
    check.tensor("input", input, (..., "length"))
    check.integer("topk", topk)
    check.flag("sorted", sorted)
    check.flag("sorted_index", sorted_index)
    check.flag("return_value", return_value)
    check.flag("abort_when_nan_found", abort_when_nan_found)
    if sorted and sorted_index:
        raise ValueError("sorted_index: expected False beside sorted=True, got True")
    if hint is not None:
        raise ValueError(f"hint: expected None, got {type(hint).__name__}")
    check.choice("indices_type", indices_type, check.INDICES)
    if input.shape[-1] >= 2**31:
        raise ValueError(f"input: expected rows shorter than 2³¹, got shape {list(input.shape)}")
    for name, per_row in (("begin", begin), ("end", end), ("output_idx_offset", output_idx_offset)):
        if per_row is not None:
            check.tensor(name, per_row, input.shape[:-1], dtypes=check.INDICES, device=input.device)
    if output_idx is not None:
        check.tensor("output_idx", output_idx, (*input.shape[:-1], topk), dtypes=(indices_type,), device=input.device)
    largest = 2**31 - 1 if indices_type == torch.int32 else 2**63 - 1
    check.integer("idx_oob_fill_value", idx_oob_fill_value, low=-largest - 1, high=largest)
    fill = value_oob_fill_value
    if not isinstance(fill, float) or (fill > -math.inf and fill < math.inf):
        bound = torch.finfo(input.dtype).max
        check.number("value_oob_fill_value", fill, low=-bound, high=bound)


def require_valid_rows(
    input: Tensor, begin: Tensor | None, end: Tensor | None, offset: Tensor | None, indices_type: torch.dtype
) -> None:
    length = input.shape[-1]
    stop: Tensor | int = length
    if end is not None:
        stop = end.long()
        require((stop >= 0) & (stop <= length), "end: expected 0 ≤ end ≤ the rows' length")
    if begin is not None:
        require((begin >= 0) & (begin <= stop), "begin: expected 0 ≤ begin ≤ end")
    if offset is not None and indices_type == torch.int32:
        fits = (offset.long() >= -(2**31)) & (offset.long() <= 2**31 - stop)
        require(fits, "output_idx_offset: expected offsets that keep the indices within int32")


def require_no_nan(is_nan: Tensor) -> None:
    require(~is_nan, "input: expected no NaN between begin and end")


def in_range(input: Tensor, begin: Tensor | None, end: Tensor | None) -> Tensor:
    position = torch.arange(input.shape[-1], device=input.device)
    inside = position >= (0 if begin is None else begin.unsqueeze(-1))
    return inside if end is None else inside & (position < end.unsqueeze(-1))


def _positions(input: Tensor, topk: int, sorted: bool, inside: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen positions [..., topk], then -1, and which rows [..., 1] hold a NaN. Those choose nothing."""
    keys, length = input.detach().where(inside, -math.inf), input.shape[-1]
    # torch.topk promises no order among ties, so it only finds the cut. A NaN makes that NaN.
    cut = keys.topk(min(topk, length), sorted=False).values.amin(-1, keepdim=True)
    above, tied = keys > cut, (keys == cut) & inside
    chosen = above | (tied & (tied.cumsum(-1, dtype=torch.int32) <= topk - above.sum(-1, keepdim=True)))
    ranks = torch.arange(1, topk + 1, dtype=torch.int32, device=input.device).repeat(*input.shape[:-1], 1)
    positions = torch.searchsorted(chosen.cumsum(-1, dtype=torch.int32).contiguous(), ranks)
    positions = positions.where(positions < length, -1)
    if sorted:
        # Adding 0 turns -0 into +0, which a radix sort could tell apart.
        values = _values_at(keys, positions, -math.inf) + 0.0
        positions = positions.gather(-1, values.argsort(dim=-1, descending=True, stable=True))
    return positions, cut.isnan()


def _values_at(input: Tensor, positions: Tensor, fill: float) -> Tensor:
    return input.gather(-1, positions.clamp_min(0)).where(positions >= 0, fill)


def topk(
    input: Tensor,
    topk: int,
    sorted: bool = False,
    begin: Tensor | None = None,
    end: Tensor | None = None,
    indices_type: torch.dtype = torch.int64,
    sorted_index: bool = False,
    hint: None = None,
    output_idx: Tensor | None = None,
    output_idx_offset: Tensor | None = None,
    idx_oob_fill_value: int = 2**31 - 1,
    value_oob_fill_value: float = -math.inf,
    return_value: bool = True,
    abort_when_nan_found: bool = True,
) -> tuple[Tensor | None, Tensor]:
    """The values (or None) and indices [..., topk] of the largest entries of input [..., N].

    A row's entries are those from `begin` [...] up to `end` [...], and a tie goes to the lower index. The result
    is in descending order of value if `sorted`, and in ascending order of index if `sorted_index`. Indices count
    from the row's start, plus `output_idx_offset` [...], and are written to `output_idx` if it is given.
    A row with fewer than `topk` entries ends in the two fill values.

    A NaN among a row's entries raises. With `abort_when_nan_found=False` that row's first index is 0x3F3F3F3F.
    """
    check_topk(
        input,
        topk,
        sorted,
        begin,
        end,
        indices_type,
        sorted_index,
        hint,
        output_idx,
        output_idx_offset,
        idx_oob_fill_value,
        value_oob_fill_value,
        return_value,
        abort_when_nan_found,
    )
    require_valid_rows(input, begin, end, output_idx_offset, indices_type)
    positions, has_nan = _positions(input, topk, sorted, in_range(input, begin, end))
    if abort_when_nan_found:
        require_no_nan(has_nan)
    indices = positions if output_idx_offset is None else positions + output_idx_offset.unsqueeze(-1)
    marked = has_nan & (torch.arange(topk, device=input.device) == 0)
    indices = indices.where(positions >= 0, idx_oob_fill_value).where(~marked, NAN_MARK).to(indices_type)
    values = _values_at(input, positions, value_oob_fill_value) if return_value else None
    return values, indices if output_idx is None else output_idx.copy_(indices)
