import nnkit
from nnkit import functional
from tests.every_module.cases.case import ModuleCase, without_placement

MODULES = [
    ModuleCase(
        name="SwiGLU",
        constructor=without_placement(nnkit.SwiGLU),
        choices={"limit": [1.5, 0.5, None]},
        changeable=("limit",),
        inputs=lambda make, settings: {"x": make.activation(32)},
        reference=lambda state, settings, x: functional.silu_and_mul(x, settings.limit),
        tilelang=True,
    )
]
