"""Which of a model's parameters suit SinkhornOptimizer."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from nnkit.modules.engram import Engram
from nnkit.optim._layers import named_layers, weights_of

NOT_TOKENS = re.compile(r"pos|wpe|type|segment|bias")
_HEAD_NAMES = ("lm_head", "head", "output", "unembed", "embed_out")


def split_parameters(
    model: nn.Module, *, tables: Iterable[nn.Module] | None = None
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Split the trainable parameters into (tables, rest), each listed once and in the model's order.

    The tables are those of the Engram layers, the token embedding and the output head:

    - The embedding is what `model.get_input_embeddings()` returns. Without that method, it is each
      `nn.Embedding` whose name does not mark it as one of positions or segments.
    - The head is each `nn.Linear` with one output per token of an embedding that is named
      `lm_head`, `head`, `output`, `unembed` or `embed_out`, or else is the model's last.

    An adapter's own matrices are never tables.
    `tables` replaces that search: it lists the modules whose `weight` is a table, besides Engram's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    # Saved optimizer state depends on the result, so a layer that is compiled on its own still goes by another name.
    owners = token_tables(model, named_layers(model, through=())) if tables is None else list(tables)
    known = set(model.parameters())
    for owner in owners:
        if not _has_matrix(owner) or not known.issuperset(weights_of(owner)):
            raise ValueError(
                f"tables: expected modules of the model with a matrix `weight`, got {type(owner).__name__}"
            )
    chosen = {weight for owner in (*engram_tables(model), *owners) for weight in weights_of(owner)}
    trainable = [param for param in model.parameters() if param.requires_grad]
    return [p for p in trainable if p in chosen], [p for p in trainable if p not in chosen]


def engram_tables(model: nn.Module) -> list[nn.Module]:
    return [module.embed for module in model.modules() if isinstance(module, Engram)]


def token_tables(model: Any, layers: Mapping[nn.Module, str]) -> list[nn.Module]:
    """The token embeddings, then the heads. `layers` are the model's, with their names."""
    try:
        declared = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        declared = None
    # A model of images declares its patches' convolution, or nothing.
    embeddings = [declared] if _has_matrix(declared) else []
    memories = engram_tables(model)
    embeddings = embeddings or [
        layer
        for layer, name in layers.items()
        if isinstance(layer, nn.Embedding) and layer not in memories and not NOT_TOKENS.search(name)
    ]
    shapes = [weight.shape for embedding in embeddings for weight in weights_of(embedding)]
    vocabularies = {shape[0] for shape in shapes}
    linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
    heads = [layer for layer in linears if layers[layer] in _HEAD_NAMES and layer.out_features in vocabularies]
    # Where the vocabulary is as large as the model is wide, the last layer's size proves nothing.
    telling = vocabularies - {shape[-1] for shape in shapes}
    return embeddings + (heads or [layer for layer in linears[-1:] if layer.out_features in telling])


def _has_matrix(module: Any) -> bool:
    return isinstance(module, nn.Module) and any(weight.ndim == 2 for weight in weights_of(module))
