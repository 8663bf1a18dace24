"""How much a model's mHC blocks can amplify a signal on its way through the streams."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnkit import ops
from nnkit.modules._roles import ReturnsMixing
from nnkit.modules.mhc import MHCBlock


class AmaxGain(NamedTuple):
    """Both are 1 for doubly stochastic mixing. Growth far past that means an unstable residual path."""

    forward: float
    backward: float


def amax_gain(model: nn.Module, /, *args: Any, **kwargs: Any) -> AmaxGain:
    """Run `model(*args, **kwargs)` in evaluation mode without gradients, and measure its stream mixing.

    Per token, P = comb_lastᵀ···comb_firstᵀ over the blocks in the order they run. The forward gain is
    P's largest row sum and the backward gain its largest column sum, each averaged over the tokens.
    The blocks are MHCBlocks, or the hyper-connections of a patched transformers model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    product: Tensor | None = None

    def before_block(block: Any, block_args: tuple[Any, ...], block_kwargs: dict[str, Any]) -> None:
        x = block_args[0] if block_args else block_kwargs["x"]
        settings = (block.sinkhorn_iters, block.eps, block.norm_eps)
        multiply(ops.mhc_coefficients(x, block.fn, block.scale, block.base, *settings)[2])

    def multiply(comb: Tensor) -> None:
        nonlocal product
        if product is not None and product.shape != comb.shape:
            raise ValueError(f"model: expected every block to mix {list(product.shape)}, got {list(comb.shape)}")
        # Not a matrix product, which autocast or TF32 would round.
        product = comb.mT if product is None else (comb.unsqueeze(-1) * product.to(comb.device).unsqueeze(-2)).sum(-3)

    with contextlib.ExitStack() as undo:
        # Undone in reverse, so parents come first. `train` may do more than set the flag, such as unmerge an adapter.
        for module in reversed(list(model.modules())):
            undo.callback(module.train, module.training)
            if isinstance(module, MHCBlock):
                undo.enter_context(module.register_forward_pre_hook(before_block, with_kwargs=True))
            elif isinstance(module, ReturnsMixing):
                undo.enter_context(module.register_forward_hook(lambda _, __, output: multiply(output[1])))
        model.eval()
        # A compiled model would not notice the hooks.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model(*args, **kwargs)
    if product is None or product.numel() == 0:
        raise ValueError(
            "model: expected it to run an MHCBlock on at least one token, got none. "
            "Of the models that `patch` takes, DeepSeek-V4 and GLM-5-next have mHC, and must be patched first"
        )
    return AmaxGain(*(product.sum(dim).abs().amax(-1).mean().item() for dim in (-1, -2)))
