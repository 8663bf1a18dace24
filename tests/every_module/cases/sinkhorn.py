import torch

from nnkit import functional
from tests.every_module.cases.case import OptimizerCase

RULE = {
    "lr": [0.5, 0.2],
    "momentum": [0.5, 0.95, 0.0],
    "nesterov": [True, False],
    "steps": [3, 1],
    "tau": [0.3, 1e-3],
    "gamma": [0.4, 0.18],
    "eps": [0.01, 1e-20],
    "weight_decay": [0.1, 0.0],
}


def read_state(param, state, group):
    momentum = state.get("momentum_buffer", torch.zeros_like(param, dtype=group["momentum_dtype"]))
    assert momentum.dtype == group["momentum_dtype"]
    if "row_decay" in state:
        momentum = momentum * state["row_decay"][:, None]
        if param.grad is not None and not param.grad.is_sparse:
            # A dense step starts by multiplying the decay into the buffer, which rounds.
            momentum = momentum.to(group["momentum_dtype"])
    return {
        "momentum": momentum.to(torch.float32, copy=True),
        "step": state.get("step", torch.tensor(0, device=param.device)).clone(),
    }


def reference(weight, grad, state, group):
    functional.sinkhorn_update(weight, grad, state["momentum"], **{name: group[name] for name in RULE})
    state["step"] += 1


def is_steady(grad, state, group):
    """No row is near the norm at which it stops moving."""
    direction = functional.sinkhorn_momentum_update(grad, state["momentum"], group["momentum"], group["nesterov"])
    norms = direction.norm(dim=1)
    return not ((norms / (group["tau"] * norms.mean()) - 1).abs() < 0.02).any()


OPTIMIZERS = [
    OptimizerCase(
        name="SinkhornOptimizer",
        choices=RULE
        | {"momentum_dtype": [torch.float32, torch.bfloat16], "stochastic_rounding": [False, True], "seed": [0, 7]},
        changeable=tuple(RULE),
        shapes=((11, 8), (6, 40)),
        read_state=read_state,
        reference=reference,
        steady=is_steady,
        state_dtypes={"momentum": "momentum_dtype"},
        sparse_on=("eager", "triton", "tilelang"),
        stochastic="stochastic_rounding",
        tilelang=True,
    )
]
