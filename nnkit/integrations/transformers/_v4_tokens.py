"""What a patched V4's layers get in place of a length-by-length mask."""

from typing import NamedTuple

from torch import Tensor

from nnkit.functional.attention.layout import rows_of


class Tokens(NamedTuple):
    """Each is [batch, length]. It holds no floats, which FSDP would cast."""

    # Which tokens are no padding, and the order that puts those first. Both are None without a mask.
    real: Tensor | None
    order: Tensor | None
    # In that order: the same flags, and each token's position in its document.
    live: Tensor
    positions: Tensor

    def padding_last(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        return rows_of(x, self.order).where(self.live.unsqueeze(-1), 0)

    def in_place(self, x: Tensor) -> Tensor:
        """Undoes `padding_last`. Padding gets zeros."""
        if self.order is None:
            return x
        return rows_of(x.where(self.live.unsqueeze(-1), 0), self.order.argsort())


def order_tokens(numbers: Tensor, is_masked: bool) -> Tokens:
    """From each token's number in its document, which is 0 for padding."""
    real, order = None, None
    if is_masked:
        real, order = numbers > 0, (numbers == 0).argsort(stable=True)
        numbers = numbers.gather(-1, order)
    return Tokens(real, order, numbers > 0, (numbers - 1).clamp_min(0))
