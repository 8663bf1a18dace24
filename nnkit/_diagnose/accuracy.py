"""How far results are from the truth, and how far they may be."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_FLOOR = 1e-5
# Tensor cores cut both operands to 10 bits of mantissa.
TF32_FLOOR = 2.0**-9
# Fewer elements than this are too few to compare two rounding errors by.
FEW = 32
# What float32 arithmetic may move a value by, before it is rounded to a narrow format.
SLACK = 1e-5


class Deviation(NamedTuple):
    what: str
    error: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.error <= self.bound

    @property
    def severity(self) -> float:
        """The share of its bound that the error takes. NaN is the worst."""
        if self.bound > 0 and not math.isnan(self.error):
            return self.error / self.bound
        return 0.0 if self.ok else math.inf


def exceptions(what: str, holds: Tensor) -> Deviation:
    """Counts the elements for which something that must hold does not."""
    return Deviation(what, int((~holds).sum()), 0)


def expectation(what: str, got: object, expected: object) -> Deviation:
    return Deviation(f"{what}: expected {expected}, got {got}", int(got != expected), 0)


def of_form(what: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Deviation:
    return expectation(what, (list(tensor.shape), tensor.dtype), (list(shape), dtype))


def against_eager(
    what: str, ours: Tensor, eager: Tensor, exact: Tensor, floor: float, inner_eps: float = 0.0
) -> Iterator[Deviation]:
    """The maximum and the RMS error may be twice eager's, plus a floor. Integers must be equal.

    A sum whose factors and terms were each rounded to `inner_eps` gets those two roundings, or four for a few values.
    """
    form = of_form(what, ours, eager.shape, eager.dtype)
    if not form.ok:
        yield form
    elif ours.device != eager.device:
        yield expectation(what, ours.device, eager.device)
    elif not ours.is_floating_point():
        yield exceptions(f"{what}, unequal elements", ours == exact)
    elif ours.numel():
        for name, measure in (("largest", _largest), ("RMS", _rms)):
            # Inputs are of unit size, so a result that cancels to nearly 0 has noise of that scale.
            bound = 2 * measure(eager - exact.double()) + floor * max(measure(exact), 1.0)
            bound += inner_eps * (2 * max(measure(exact), 1.0) if exact.numel() < FEW else measure(exact))
            yield Deviation(f"{what}, {name} error", measure(ours - exact.double()), bound)


def _largest(values: Tensor) -> float:
    return values.abs().max().item()


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def nearest(what: str, rounded: Tensor, exact: Tensor, mantissa_bits: int, smallest_normal: float) -> Deviation:
    """Each value is the format's nearest, or at a rounding boundary the one on its other side."""
    binade = exact.abs().clamp_min(smallest_normal).log2().floor().exp2()
    allowed = binade * 2.0 ** -(mantissa_bits + 1) + SLACK * exact.abs()
    return exceptions(f"{what}, misrounded elements", (rounded.double() - exact).abs() <= allowed)


def rounds_to(what: str, rounded: Tensor, exact: Tensor, dtype: torch.dtype) -> Deviation:
    form, info = of_form(what, rounded, exact.shape, dtype), torch.finfo(dtype)
    if not form.ok:
        return form
    mantissa_bits = round(1 / info.eps).bit_length() - 1
    return nearest(what, rounded, exact.clamp(info.min, info.max), mantissa_bits, info.smallest_normal)
