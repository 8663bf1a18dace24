"""Counts the steps that an optimizer skips, and reports them without making the host wait."""

import warnings

import torch
from torch import Tensor

# More than a loss scale needs to come down from any start.
MAX_IN_A_ROW = 50


class Skips:
    """The counts lie on the steps' device. The host reads a copy, which arrives once the device has got that far."""

    def __init__(self) -> None:
        # In all, and in a row. They are replaced by the first step on a device.
        self._counts = self._arrived = torch.zeros(2, dtype=torch.int64, device="cpu")
        self._reported = self._raised = 0

    @property
    def total(self) -> Tensor:
        return self._counts[0].clone()

    def record(self, finite: Tensor) -> None:
        if finite.is_meta:
            return
        if self._counts.is_cpu and not finite.is_cpu:
            # Only a copy to pinned memory leaves the host free. Elsewhere than on CUDA, there may be none.
            self._arrived = self._counts.pin_memory() if finite.device.type == "cuda" else self._counts
            self._counts = self._arrived.to(finite.device, non_blocking=True)
        skipped = ~finite.to(self._counts.device)
        self._counts.add_(skipped)[1].mul_(skipped)
        self._arrived.copy_(self._counts, non_blocking=self._counts.device.type == "cuda")

    def report(self, optimizer: str, warn: bool) -> None:
        total, in_a_row = self._arrived.tolist()
        # What has been raised does not count again, so a caller that has mended the cause can go on.
        if min(in_a_row, total - self._raised) >= MAX_IN_A_ROW:
            self._reported = self._raised = total
            raise FloatingPointError(
                f"{optimizer} has skipped the last {in_a_row} steps, because their gradients were not finite. "
                "Its parameters and state are those of the last good step"
            )
        is_news, self._reported = total > self._reported, total
        if is_news and warn:
            message = f"{optimizer} skipped a step whose gradient was not finite ({total} so far)"
            # Past `_step`, `step` and torch's wrappers of them.
            warnings.warn(message, RuntimeWarning, stacklevel=7)
