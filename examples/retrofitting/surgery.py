"""Puts mHC and Engram into a transformers causal language model. It needs only torch and nnkit, so it can be copied.

The model still makes its own embeddings, masks, positions and logits. Its decoder layers give way to stand-ins that
note the arguments meant for them, and the last stand-in runs one MHCStack of their norms, attentions and MLPs.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import nnkit

# A decoder layer's children, as the f and g of `x = x + f(x); x = x + g(x)`, each in the order that they run.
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
# Each block shrinks the streams by about eps. Over many blocks, the default of 1e-6 would show in the logits.
EPS = 1e-9


def retrofit(
    model: Any, token_map: Tensor | None = None, *, streams: int = 4, engram_layer: int = 1, table_size: int = 8192
) -> list[nn.Parameter]:
    """Wrap each attention and MLP in an MHCBlock, and put an Engram ahead of decoder layer `engram_layer`.

    This works in place, and returns the new parameters. Compare the logits before and after: a layer may have
    the children of a known layout, and yet do more with them.
    """
    layers, pretrained = decoder_layers(model), set(model.parameters())
    if not 0 <= engram_layer < len(layers):
        raise ValueError(f"engram_layer: expected 0 to {len(layers) - 1}, got {engram_layer}")
    width, vocab_size = model.config.hidden_size, model.get_input_embeddings().num_embeddings
    place = {"device": model.device, "dtype": model.dtype}

    # With init="identity" a block starts as x + branch(x), and an Engram as x.
    steps: list[nn.Module] = [
        nnkit.MHCBlock(Branch(layer, names), width, streams=streams, eps=EPS, init="identity", **place)
        for layer in layers
        for names in _layout(layer)
    ]
    hasher = nnkit.NgramHash(vocab_size, table_size, layers=(engram_layer,), token_map=token_map, **place)
    steps.insert(2 * engram_layer, nnkit.Engram(width, hasher.num_rows[0], streams=streams, init="identity", **place))

    *others, last = layers
    stand_ins = [*map(StandIn, others), LastStandIn(last, hasher, nnkit.MHCExpand(streams), nnkit.MHCStack(steps))]
    for index, stand_in in enumerate(stand_ins):
        layers[index] = stand_in
    model.base_model.register_forward_pre_hook(_start_pass, with_kwargs=True)
    model.config.use_cache = model.generation_config.use_cache = False
    # Gemma 2 names one, and transformers refuses to save that beside use_cache=False.
    model.generation_config.cache_implementation = None
    model.train(model.training)
    return [param for param in model.parameters() if param not in pretrained]


def decoder_layers(model: Any) -> nn.ModuleList:
    """The model's list of decoder layers. Raises ValueError unless each has one of the LAYOUTS."""
    lists = [child for child in model.base_model.children() if isinstance(child, nn.ModuleList) and len(child)]
    if len(lists) != 1:
        raise ValueError(f"expected one list of decoder layers in {type(model.base_model).__name__}, got {len(lists)}")
    for layer in lists[0]:
        _layout(layer)
    return lists[0]


def _layout(layer: nn.Module) -> list[list[str]]:
    parts = [name for name, _ in (*layer.named_children(), *layer.named_parameters(recurse=False))]
    for branches in LAYOUTS.values():
        if set(parts) == set(" ".join(branches).split()):
            return [branch.split() for branch in branches]
    raise ValueError(
        f"expected layers like those of {', '.join(LAYOUTS)}, got {type(layer).__name__}({', '.join(parts)})"
    )


class Branch(nn.ModuleDict):
    """Some children of a decoder layer, run in turn. The attention gets the layer's arguments."""

    def __init__(self, layer: nn.Module, names: Sequence[str]) -> None:
        super().__init__({name: layer.get_submodule(name) for name in names})

    def forward(self, x: Tensor, **arguments: Any) -> Tensor:
        for name, part in self.items():
            output = part(x, **arguments) if name in ATTENTIONS else part(x)
            # An attention also returns its weights, and some MoEs their scores.
            x = output[0] if isinstance(output, tuple) else output
        return x


def _start_pass(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """transformers hands unknown keywords down to every layer, so a pass carries its notes and modules keep none."""
    given = dict(zip(inspect.signature(base.forward).parameters, args, strict=False)) | kwargs if args else kwargs
    input_ids, mask = given.get("input_ids"), given.get("attention_mask")
    if input_ids is None:
        raise ValueError("input_ids: expected token ids, which Engram hashes, got None")
    if given.get("use_cache") or any(given.get(name) is not None for name in ("past_key_values", "cache")):
        raise ValueError("use_cache: expected False and no cache, since Engram needs the earlier tokens too")
    return args, {**kwargs, "notes": {"input_ids": input_ids, "mask": mask, "calls": []}}


class StandIn(nn.Module):
    """Notes the arguments of a decoder layer, which can differ from the next one's, as with sliding windows."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.argument_names = list(inspect.signature(layer.forward).parameters)[1:]

    def forward(self, hidden: Tensor, *args: Any, notes: dict[str, Any], **kwargs: Any) -> Tensor:
        notes["calls"].append(dict(zip(self.argument_names, args, strict=False)) | kwargs)
        return hidden


class LastStandIn(StandIn):
    """Runs all the layers, now that their arguments are known."""

    def __init__(
        self, layer: nn.Module, hasher: nnkit.NgramHash, expand: nnkit.MHCExpand, stack: nnkit.MHCStack
    ) -> None:
        super().__init__(layer)
        self.hash, self.expand, self.stack = hasher, expand, stack

    def forward(self, hidden: Tensor, *args: Any, notes: dict[str, Any], **kwargs: Any) -> Tensor:
        super().forward(hidden, *args, notes=notes, **kwargs)
        mask = None if notes["mask"] is None else notes["mask"].bool()
        (rows,) = self.hash(notes["input_ids"], mask=mask)
        layer_kwargs = [arguments for call in notes["calls"] for arguments in (call, None)]
        layer_kwargs.insert(2 * self.hash.layers[0], {"rows": rows, "mask": mask})
        # The mean of equal streams is that stream. MHCHead would rescale it.
        return self.stack(self.expand(hidden), layer_kwargs).mean(-2)
