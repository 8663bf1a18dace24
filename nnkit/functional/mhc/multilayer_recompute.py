"""Rebuilds the streams of several blocks from their coefficients and their sublayers' outputs."""

from collections.abc import Sequence

from torch import Tensor

from nnkit import _checks as check
from nnkit.functional.mhc.post import mhc_post
from nnkit.functional.mhc.pre_apply_mix import mhc_pre_apply_mix


def check_mhc_multilayer_recompute(
    x: Tensor,
    pre_mixes: Sequence[Tensor],
    layer_outputs: Sequence[Tensor],
    post_mixes: Sequence[Tensor],
    comb_mixes: Sequence[Tensor],
) -> None:
    check.tensor("x", x, (..., "streams", "width"))
    check.sequence("pre_mixes", pre_mixes)
    check.sequence("post_mixes", post_mixes, (len(pre_mixes), len(pre_mixes) - 1))
    check.sequence("layer_outputs", layer_outputs, (len(post_mixes),))
    check.sequence("comb_mixes", comb_mixes, (len(post_mixes),))
    for name, tensors, shape in (
        ("pre_mixes", pre_mixes, x.shape[:-1]),
        ("layer_outputs", layer_outputs, (*x.shape[:-2], x.shape[-1])),
        ("post_mixes", post_mixes, x.shape[:-1]),
        ("comb_mixes", comb_mixes, (*x.shape[:-1], x.shape[-2])),
    ):
        for layer, tensor in enumerate(tensors):
            check.tensor(f"{name}[{layer}]", tensor, shape, device=x.device)


def mhc_multilayer_recompute(
    x: Tensor,
    pre_mixes: Sequence[Tensor],
    layer_outputs: Sequence[Tensor],
    post_mixes: Sequence[Tensor],
    comb_mixes: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """Replay `mhc_pre_apply_mix` and `mhc_post` from the first streams x, without running a sublayer.

    Returns each layer's input and the streams after each update. There is one update (an entry in each
    of the last three lists) per layer, or none for the last layer.
    """
    check_mhc_multilayer_recompute(x, pre_mixes, layer_outputs, post_mixes, comb_mixes)
    streams = [x]
    for y, post, comb in zip(layer_outputs, post_mixes, comb_mixes, strict=True):
        streams.append(mhc_post(y, streams[-1], post, comb))
    return [mhc_pre_apply_mix(streams[layer], pre) for layer, pre in enumerate(pre_mixes)], streams[1:]
