import torch

from tests.cases import CASES as OPS
from tests.every_module.cases.case import ModuleCase


def reference(state, settings, x):
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    weights = (state["packed_weight"], state["scales"], state["bias"] if settings.bias else None)
    return OPS["int4_linear"].definition(x, *weights, settings.group_size, settings.activation_bits)


MODULES = [
    ModuleCase(
        name="Int4Linear",
        sizes=(
            {"in_features": 39, "out_features": 4, "group_size": 32},
            {"in_features": 96, "out_features": 24, "group_size": None},
            {"in_features": 128, "out_features": 3, "group_size": 64},
        ),
        choices={"bias": [True, False], "activation_bits": [8, 4]},
        changeable=("activation_bits",),
        values={"scales": lambda make, shape: make.uniform(*shape, low=0.01, high=0.05)},
        float32=("scales",),
        inputs=lambda make, settings: {"x": make.activation(settings.in_features)},
        differentiable=(),
        reference=reference,
    )
]
