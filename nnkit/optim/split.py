"""Which of a model's parameters suit SinkhornOptimizer."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from nnkit.modules.engram import Engram

_NOT_TOKENS = re.compile(r"pos|wpe|type|segment|bias")
# Inside PEFT's wrappers: the layer itself, and what is only added to it.
_WRAPPED = ("base_layer", "original_module")
_ADAPTER = re.compile(r"(?<![^.])lora_")
_INSIDE_WRAPPER = re.compile(rf"{_ADAPTER.pattern}|\.(base_layer|original_module|modules_to_save)(\.|$)")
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
    chosen = find_tables(model, tables)
    trainable = [param for param in model.parameters() if param.requires_grad]
    return [p for p in trainable if p in chosen], [p for p in trainable if p not in chosen]


def find_tables(model: nn.Module, tables: Iterable[nn.Module] | None = None) -> set[Tensor]:
    """Frozen ones too."""
    memories = [module.embed for module in model.modules() if isinstance(module, Engram)]
    owners, known = _token_tables(model, memories) if tables is None else list(tables), set(model.parameters())
    for owner in owners:
        if not _has_matrix(owner) or known.isdisjoint(_copies(owner)):
            raise ValueError(
                f"tables: expected modules of the model with a matrix `weight`, got {type(owner).__name__}"
            )
    return {param for owner in (*memories, *owners) for param in _copies(owner)}


def unwrapped(model: Any) -> nn.Module:
    """The model inside DistributedDataParallel and torch.compile."""
    for name, child in model.named_children():
        if name == "_orig_mod" or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return unwrapped(child)
    return model


def _has_matrix(module: Any) -> bool:
    return isinstance(weight := getattr(module, "weight", None), Tensor) and weight.ndim == 2


def _copies(owner: Any) -> list[nn.Parameter]:
    """The parameters that stand for a module's weight. Adapters' wrappers and parametrizations keep it further in."""
    named = owner.named_parameters()
    return [param for name, param in named if param.shape == owner.weight.shape and not _ADAPTER.search(name)]


def _token_tables(model: Any, memories: Iterable[nn.Module]) -> list[Any]:
    named: list[tuple[str, Any]] = [
        (path.rpartition(".")[2], module) for path, module in model.named_modules() if not _INSIDE_WRAPPER.search(path)
    ]
    try:
        # A model of images declares its patches' projection, or nothing.
        embeddings = [declared] if _has_matrix(declared := model.get_input_embeddings()) else []
    except (AttributeError, NotImplementedError):
        embeddings = [
            module
            for name, module in named
            if _is_a(module, nn.Embedding) and module not in memories and not _NOT_TOKENS.search(name)
        ]
    vocabularies = {embedding.weight.shape[0] for embedding in embeddings}
    linears = [(name, module) for name, module in named if _is_a(module, nn.Linear)]
    heads = [module for name, module in linears if name in _HEAD_NAMES and len(module.weight) in vocabularies]
    # Where the vocabulary is as large as the model is wide, the last layer's size proves nothing.
    telling = vocabularies - {embedding.weight.shape[1] for embedding in embeddings}
    return embeddings + (heads or [module for _, module in linears[-1:] if len(module.weight) in telling])


def _is_a(module: nn.Module, kind: type) -> bool:
    """Whether it is one, or PEFT's wrapper of one."""
    inner = (child for name, child in module.named_children() if name in _WRAPPED)
    return isinstance(next(inner, module), kind) and _has_matrix(module)
