"""DeepSeek-V4.1's recipe: the rule and settings of each of a model's parameters, before a user's changes."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from nnkit.modules._short_conv import ShortConv
from nnkit.modules.engram_gate import EngramGate
from nnkit.optim._fused_matrices import rows_to_split
from nnkit.optim._layers import named_layers, own_parameters, weights_of
from nnkit.optim.split import NOT_TOKENS, engram_tables, token_tables

_ENGRAM_FACTOR = 5.0
# Names of what may have the shape of a matrix, and is none: pos_embed, cls_token, position_bias, A_log and the like.
_NOT_A_MATRIX = re.compile(
    r"bias|emb|token|sink|scale|norm|_log$|^(d|pe|wpe|gamma|beta)$|(^|_)(base|pos|positions?|ape)(_|$)", re.IGNORECASE
)
_NORM = re.compile(r"Norm(\d[dD]|Gated)?$")
_NORM_WEIGHTS = ("weight", "gamma", "scale", "g")
_CLASSIFIERS = ("classifier", "score", "qa_outputs", "head", "fc", "output")


def default_rules(model: nn.Module, weight_decay: float) -> dict[Tensor, dict[str, Any]]:
    """For frozen parameters too."""
    layers = named_layers(model)
    split, chosen = rows_to_split(layers), dict[Tensor, dict[str, Any]]()

    def choose(params: Iterable[Tensor], rule: str, decays: bool, **settings: Any) -> None:
        """The first choice for a parameter stands."""
        for param in params:
            own = {"rule": rule, "weight_decay": weight_decay if decays else 0.0, "split_rows": split.get(param)}
            chosen.setdefault(param, own | settings | {"decays": decays})

    choose(_weights(engram_tables(model)), "sinkhorn", False, lr_factor=_ENGRAM_FACTOR)
    choose(_tables(model, layers), "sinkhorn", False)
    tables = set(chosen)
    # Like a head, a classifier is no hidden layer. Its few rows are no table either.
    choose(_classifier(model, layers), "adamw", True)
    for layer, layer_name in layers.items():
        for name, param in own_parameters(layer):
            choose([param], *_kind(layer, layer_name, name, param))
    # What remains belongs to adapters and parametrizations. Those of a table hold a vector for each token.
    for module in model.modules():
        if not tables.isdisjoint(weights_of(module)):
            choose(module.parameters(), "adamw", False)
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False):
            choose([param], *_kind(module, path.rpartition(".")[2], name, param))
    return chosen


def _weights(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [weight for module in modules for weight in weights_of(module)]


def _tables(model: nn.Module, layers: dict[nn.Module, str]) -> list[nn.Parameter]:
    """Those of `split_parameters`, a head whose size is padded, and further embeddings of the tokens."""
    found = _weights(token_tables(model, layers))
    found += _weights([layer for layer, name in layers.items() if name == "lm_head"])
    if found := [weight for weight in found if weight.ndim == 2]:
        others = [
            each for each, name in layers.items() if isinstance(each, nn.Embedding) and not NOT_TOKENS.search(name)
        ]
        found += [weight for weight in _weights(others) if 2 * len(weight) > len(found[0])]
    return found


def _classifier(model: nn.Module, layers: dict[nn.Module, str]) -> list[nn.Parameter]:
    """The last linear layer, if it is named as one and belongs to no numbered block."""
    last = [layer for layer in layers if isinstance(layer, nn.Linear)][-1:]
    outside = {module for path, module in model.named_modules() if not re.search(r"\d\.", path)}
    return _weights([layer for layer in last if layers[layer] in _CLASSIFIERS and layer in outside])


def _kind(owner: nn.Module, owner_name: str, name: str, param: Tensor) -> tuple[str, bool]:
    """The rule of a parameter that is no table, and whether it decays."""
    # A list or a dict of parameters has the name that says what they are.
    if isinstance(owner, nn.ParameterList | nn.ParameterDict):
        name = f"{owner_name}_{name}"
    if isinstance(owner, EngramGate | ShortConv):
        return "adamw", True
    if any(_NORM.search(kind.__name__) for kind in type(owner).__mro__):
        return "adamw", name in _NORM_WEIGHTS
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or param.ndim < 2 or _NOT_A_MATRIX.search(name):
        return "adamw", False
    is_convolution = param.ndim > 3 or (param.ndim == 3 and hasattr(owner, "kernel_size"))
    if is_convolution or min(param.shape[-2:]) < 2 or param.numel() == 0:
        return "adamw", name == "weight"
    return "muon", True
