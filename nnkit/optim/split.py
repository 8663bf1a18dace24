"""Which of a model's parameters suit SinkhornOptimizer."""

import re
from collections.abc import Iterable

from torch import nn

from nnkit.modules.engram import Engram

_NOT_TOKENS = re.compile(r"pos|wpe|type|segment|bias")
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

    `tables` replaces that search: it lists the modules whose `weight` is a table, besides Engram's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    memories = [module.embed for module in model.modules() if isinstance(module, Engram)]
    owners = _token_tables(model, memories) if tables is None else list(tables)
    known = {id(param) for param in model.parameters()}
    for owner in owners:
        weight = getattr(owner, "weight", None)
        if weight is None or id(weight) not in known or weight.ndim != 2:
            raise ValueError(
                f"tables: expected modules of the model with a matrix `weight`, got {type(owner).__name__}"
            )

    chosen = {id(owner.weight) for owner in (*memories, *owners)}
    trainable = [param for param in model.parameters() if param.requires_grad]
    return [p for p in trainable if id(p) in chosen], [p for p in trainable if id(p) not in chosen]


def _token_tables(model: nn.Module, memories: Iterable[nn.Module]) -> list[nn.Module]:
    named = [(name.rpartition(".")[2], module) for name, module in model.named_modules()]
    declared = getattr(model, "get_input_embeddings", None)
    if declared is not None:
        embeddings = [declared()]
    else:
        embeddings = [
            module
            for name, module in named
            if isinstance(module, nn.Embedding) and module not in memories and not _NOT_TOKENS.search(name)
        ]
    vocabularies = {embedding.weight.shape[0] for embedding in embeddings}
    linears = [(name, module) for name, module in named if isinstance(module, nn.Linear)]
    heads = [module for name, module in linears if name in _HEAD_NAMES and module.out_features in vocabularies]
    # Where the vocabulary is as large as the model is wide, the last layer's size proves nothing.
    telling = vocabularies - {embedding.weight.shape[1] for embedding in embeddings}
    return embeddings + (heads or [module for _, module in linears[-1:] if module.out_features in telling])
