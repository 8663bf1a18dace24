"""Which decoder layers can be retrofitted: those that compute `x = x + f(x); x = x + g(x)`."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nnkit.integrations.transformers._mhc import layer_defaults

# A layer's children, as f and g, each in the order that they run.
LAYOUTS = {
    "Llama": ("input_layernorm self_attn", "post_attention_layernorm mlp"),
    "GPT-2": ("ln_1 attn", "ln_2 mlp"),
    "Phi-3": ("input_layernorm self_attn resid_attn_dropout", "post_attention_layernorm mlp resid_mlp_dropout"),
    "OLMo 2": ("self_attn post_attention_layernorm", "mlp post_feedforward_layernorm"),
    "Gemma 2": (
        "input_layernorm self_attn post_attention_layernorm",
        "pre_feedforward_layernorm mlp post_feedforward_layernorm",
    ),
}
ATTENTIONS = ("self_attn", "attn")


def decoder_layers(decoder: nn.Module) -> nn.ModuleList:
    lists = [child for child in decoder.children() if isinstance(child, nn.ModuleList) and len(child)]
    if len(lists) != 1:
        raise ValueError(f"model: expected one list of decoder layers in {type(decoder).__name__}, got {len(lists)}")
    return lists[0]


def branches_of(layer: nn.Module) -> list[list[str]]:
    """The names in f and in g. Raises ValueError unless the layer's forward does just that with them."""
    parts = [name for name, _ in (*layer.named_children(), *layer.named_parameters(recurse=False))]
    kind = type(layer).__name__
    for layout in LAYOUTS.values():
        branches = [branch.split() for branch in layout]
        if set(parts) == {*branches[0], *branches[1]}:
            # Some MoEs also return their scores.
            if not any(_follows(layer, branches, paired) for paired in (ATTENTIONS, (*ATTENTIONS, "mlp"))):
                raise ValueError(f"model: expected layers that only compute x + f(x), got {kind}, which does more")
            return branches
    raise ValueError(f"model: expected layers like those of {', '.join(LAYOUTS)}, got {kind}({', '.join(parts)})")


def _follows(layer: Any, branches: list[list[str]], paired: tuple[str, ...]) -> bool:
    """Runs the layer's forward with stand-ins for its children, so its weights may be anywhere and of any size.

    Those named in `paired` return two values.
    """
    order = [*branches[0], *branches[1]]
    # GPT-2 refuses an encoder's states unless it has cross-attention.
    given = {name: None if name.startswith("encoder_") else object() for name in layer_defaults(type(layer))}
    given["any_other"] = object()

    def value(name: str, x: Tensor) -> Tensor:
        return (x + order.index(name)).sin()

    def stand_in(name: str, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(layer.get_submodule(name).forward)
        first, *others = signature.parameters
        x = args[0] if args else kwargs.pop(first)
        kwargs |= zip(others, args[1:], strict=False)
        # The attention will get all of the layer's arguments, and the other children none.
        passed = given if name in ATTENTIONS else {}
        signature.bind(x, **passed)
        if any(passed[key] is not each for key, each in kwargs.items()):
            raise ValueError(name)
        return (value(name, x), None) if name in paired else value(name, x)

    twin = copy.copy(layer)
    vars(twin).update({name: functools.partial(stand_in, name) for name in order})
    # A dropout in the layer's own code shows only in training.
    vars(twin).update(training=True, gradient_checkpointing=False)
    x = expected = torch.linspace(-1, 1, 1024, device="cpu", dtype=torch.float32).view(1, 4, -1)
    for branch in branches:
        expected = expected + functools.reduce(lambda y, name: value(name, y), branch, expected)
    try:
        output = type(layer).forward(twin, x, **given)
    # Code that does anything else with the stand-ins or the arguments may fail in any way.
    except Exception:
        return False
    return isinstance(output, Tensor) and torch.equal(output, expected)
