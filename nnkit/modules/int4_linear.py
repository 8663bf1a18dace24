"""A linear layer with 4-bit weights, for inference."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._precision import at_least_float32
from nnkit._torch import is_called_from, tree_leaves
from nnkit.functional.quant.int4_gemm import pack_int4
from nnkit.functional.quant.int4_linear import GROUP_SIZE, MAX_LINEAR_WIDTH, check_int4_settings
from nnkit.modules._layer import Layer
from nnkit.ops.quant.int4_linear import int4_linear

# The codes that a group's largest magnitude may be scaled to. Past 7 or −8 it is clipped, for finer steps elsewhere.
_PEAK_CODES = (7.0, -8.0, 6.6, 6.8, 7.2, 7.4, -7.0, -7.2, -7.4, -7.6, -7.8, -8.2, -8.4, -8.6, -8.8, -9.0)
# Weights are rounded this many at a time, which bounds the temporary memory.
_PIECE = 2**22


class Int4Linear(Layer):
    """`nn.Linear` with 4-bit weights, and activations rounded per token to `activation_bits`, 8 or 4.

    Each output channel has a scale for each `group_size` inputs, or with None only one. It has no gradient.
    """

    _float32_names = ("scales",)
    _constant_names = ("packed_weight", "scales", "bias", "settings")
    packed_weight: Tensor
    scales: Tensor
    bias: Tensor | None
    settings: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int | None = GROUP_SIZE,
        activation_bits: int = 8,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("in_features", in_features, high=MAX_LINEAR_WIDTH)
        check.integer("out_features", out_features)
        check.flag("bias", bias)
        check_int4_settings(in_features, group_size, activation_bits)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self.in_features, self.out_features = in_features, out_features
        self.group_size, self.activation_bits = group_size, activation_bits
        self._dtype = dtype or torch.get_default_dtype()
        empty = torch.empty(0, device=device, dtype=dtype).new_empty
        groups = -(-in_features // (group_size or in_features))
        self.register_buffer("packed_weight", empty(out_features, (in_features + 1) // 2, dtype=torch.uint8))
        self.register_buffer("scales", empty(groups, out_features, dtype=at_least_float32(dtype)))
        self.register_buffer("bias", empty(out_features) if bias else None)
        self.register_buffer("settings", empty(2, dtype=torch.int64))
        self.reset_parameters()

    def _initialise(self) -> None:
        """Uniform weights and bias within ±in_features^-½, as in `nn.Linear`."""
        bound = self.in_features**-0.5
        for rows in self.packed_weight.split(self._piece_rows()):
            rows.copy_(_pack(torch.randint(-7, 8, (len(rows), self.in_features), dtype=torch.int8, device=rows.device)))
        self.scales.fill_(bound / 7.5)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        self.settings.copy_(torch.tensor(self._settings(), device="cpu"))

    @classmethod
    @torch.no_grad()
    def from_linear(cls, linear: nn.Linear, *, group_size: int | None = GROUP_SIZE, activation_bits: int = 8) -> Self:
        """Round a layer's weights to the nearest codes. The result has its device and dtype, and shares no memory."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        weight, bias = linear.weight, linear.bias
        if type(weight) not in (Tensor, nn.Parameter):
            raise TypeError(f"linear: expected a plain tensor as its weight, got a {type(weight).__name__}")
        check.tensor("linear.weight", weight, ("out_features", "in_features"))
        settings: dict[str, Any] = {"group_size": group_size, "activation_bits": activation_bits}
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, **settings, device="meta", dtype=weight.dtype)
        layer.train(linear.training)
        if weight.is_meta:
            return layer
        layer.to_empty(device=weight.device)
        layer.settings.copy_(torch.tensor(layer._settings(), device="cpu"))
        if layer.bias is not None:
            layer.bias.copy_(_finite("linear.bias", bias))
        step, width = layer._piece_rows(), layer.in_features
        for rows in (slice(first, first + step) for first in range(0, len(weight), step)):
            padded = nn.functional.pad(_finite("linear.weight", weight[rows]), (0, -width % (group_size or width)))
            codes, scales = _round_groups(padded.unflatten(1, (len(layer.scales), -1)).to(layer.scales.dtype))
            layer.packed_weight[rows], layer.scales[:, rows] = _pack(codes.flatten(1)[:, :width]), scales.T
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """x [..., in_features] to [..., out_features], in x's dtype or autocast's."""
        check.tensor("x", x, (..., self.in_features), device=self.packed_weight.device)
        if not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return int4_linear(x, self.packed_weight, self.scales, self.bias, self.group_size, self.activation_bits)

    @property
    def weight(self) -> Tensor:
        """For models that ask a linear layer's weight for its dtype or device. It has no values."""
        weight = self.scales.new_empty(0, dtype=self._dtype if self.bias is None else self.bias.dtype)
        weight = weight.as_subclass(_NoWeight)
        weight.layer = self
        return weight

    @property
    def _tied_weights_keys(self) -> None:
        """transformers asks every module for these before it writes a model's weights, and nothing else."""
        if is_called_from("save_pretrained"):
            raise TypeError(
                "save_pretrained: from_pretrained cannot read an Int4Linear back, and would draw random weights. "
                "Use safetensors.torch.save_model, and load_model on a model that is converted in the same way"
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"group_size={self.group_size}, activation_bits={self.activation_bits}"
        )

    def _settings(self) -> list[int]:
        return [self.in_features, self.group_size or 0]

    def _piece_rows(self) -> int:
        return max(_PIECE // self.in_features, 1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A layer without bias has no tensor that follows casts.
        self._dtype = fn(self.scales.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # torch would copy the tensors whose shapes happen to fit, and cast any dtype to uint8.
        settings, packed = (state_dict.get(prefix + name) for name in ("settings", "packed_weight"))
        errors, scales = arguments[-1], state_dict.get(prefix + "scales")
        saved = settings.tolist() if isinstance(settings, Tensor) and not settings.is_meta else self._settings()
        # A layer with the default groups takes one scale a channel too.
        per_channel = self.group_size == GROUP_SIZE and saved == [self.in_features, 0]
        per_channel &= getattr(scales, "shape", None) == (1, self.out_features)
        if saved != self._settings() and not per_channel:
            expected = f"[in_features, group_size or 0] = {self._settings()}"
            errors.append(f"{prefix}settings: expected {expected}, got {saved}")
        elif isinstance(packed, Tensor) and packed.dtype != torch.uint8:
            errors.append(f"{prefix}packed_weight: expected dtype torch.uint8, got {packed.dtype}")
        else:
            if per_channel:
                self.group_size, self.scales = None, self.scales[:1].clone()
            super()._load_from_state_dict(state_dict, prefix, *arguments)


class _NoWeight(Tensor):
    """Refuses every use of its values. Being a subclass, it also turns off `nn.TransformerEncoder`'s fused path."""

    layer: Int4Linear

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__format__:
            return repr(args[0])
        if func not in _DESCRIPTIONS:
            weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
            raise RuntimeError(
                "Int4Linear.weight has only a dtype and a device: call the layer, or name it in convert_to_int4's "
                f"skip. The layer is {weight.layer}"
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<no values: dtype={self.dtype}, device={self.device}>"


_DESCRIPTIONS = [
    getattr(Tensor, name).__get__ for name in ("dtype", "device", "is_cpu", "is_cuda", "is_meta", "requires_grad")
]


def _finite(name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"{name}: expected finite values, got {values[~values.isfinite()][0].item()}")
    return values


def _pack(codes: Tensor) -> Tensor:
    return pack_int4(nn.functional.pad(codes, (0, codes.shape[1] % 2)))


def _round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and scales of groups [..., size]. Of a few sets of codes, each takes that of the least error.

    The error is Σ|w|·(w − scale·code)², and a set's scale is the one that minimises it. Plain squares would give
    away the large weights, which cost a language model more perplexity.
    """
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    # By a power of two, so that weights which fit are kept exactly.
    unit = (peak / (2 * peak.frexp().mantissa)).where(peak != 0, 1)
    groups, peak = groups / unit, (peak / unit).where(peak != 0, 1)
    sizes = groups.abs()

    def fitted(peak_code: Tensor | float) -> tuple[Tensor, Tensor]:
        codes = (groups * (peak_code / peak)).round_().clamp_(-8, 7)
        weighted = sizes * codes
        return codes, (weighted * groups).sum(-1, keepdim=True) / (weighted * codes).sum(-1, keepdim=True).clamp_(min=1)

    fits = map(fitted, _PEAK_CODES)
    errors = [codes.mul_(scale).sub_(groups).square_().mul_(sizes).sum(-1, keepdim=True) for codes, scale in fits]
    codes, scales = fitted(groups.new_tensor(_PEAK_CODES)[torch.stack(errors).argmin(0)])
    return codes.to(torch.int8), (scales * unit).squeeze(-1)
