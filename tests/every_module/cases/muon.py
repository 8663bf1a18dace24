import math

import torch

import nnkit
from nnkit import functional
from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.every_module.cases.case import OptimizerCase

ROUNDING = {"stochastic_rounding": [False, True], "seed": [0, 7]}
RULE = {
    "lr": [0.5, 0.2],
    "momentum": [0.5, 0.95, 0.0],
    "nesterov": [True, False],
    "gamma": [0.4, 0.18],
    "weight_decay": [0.2, 0.0],
    "split_rows": [4, None, [2, 2, 4]],
    "coefficients": [DEEPSEEK_STEPS[-3:], DEEPSEEK_STEPS[:1]],
}
ADAMW = {"lr": [0.5, 0.2], "betas": [(0.5, 0.7), (0.9, 0.95)], "eps": [0.01, 1e-20], "weight_decay": [0.2, 0.0]}


def read_state(param, state, group):
    momentum = state.get("momentum_buffer", torch.zeros_like(param, dtype=group["momentum_dtype"]))
    assert momentum.dtype == group["momentum_dtype"]
    step = state.get("step", torch.tensor(0, device=param.device))
    return {"momentum": momentum.to(torch.float32, copy=True), "step": step.clone()}


def reference(weight, grad, state, group):
    direction = functional.sinkhorn_momentum_update(grad, state["momentum"], group["momentum"], group["nesterov"])
    parts = direction.split(group["split_rows"] or weight.shape[-2], -2)
    parts = parts if weight.dtype == torch.float64 else [part.bfloat16() for part in parts]
    updates = [functional.orthogonalize(part, coefficients=group["coefficients"]).to(direction) for part in parts]
    update = torch.cat([each * math.sqrt(max(each.shape[-2:])) for each in updates], -2)
    weight.copy_(weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * group["gamma"] * update)
    state["step"] += 1


def hybrid_of_adamw(groups, **settings):
    """Its other rules are those of Muon and SinkhornOptimizer, and tests/optim compares it with them."""
    model = torch.nn.ParameterList(group["params"][0] for group in groups)
    overrides = {"0": {"rule": "adamw"} | {name: settings[name] for name in settings if name != "lr"}, "1": None}
    optimizer = nnkit.HybridOptimizer(model, settings["lr"], max_grad_norm=None, overrides=overrides)
    optimizer.add_param_group(groups[1] | {"rule": "adamw"})
    return optimizer


def read_moments(param, state, group):
    zeros = torch.zeros_like(param, dtype=torch.float32)
    moments = {name: state.get(name, zeros).clone() for name in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": state.get("step", zeros.new_zeros(())).clone()}


def adamw(weight, grad, state, group):
    (first, second), grad = group["betas"], grad.to(state["exp_avg"])
    state["step"] += 1
    mean = state["exp_avg"].lerp_(grad, 1 - first) / (1 - first ** state["step"])
    square = state["exp_avg_sq"].lerp_(grad**2, 1 - second) / (1 - second ** state["step"])
    decayed = weight.to(grad) * (1 - group["lr"] * group["weight_decay"])
    weight.copy_(decayed - group["lr"] * mean / (square.sqrt() + group["eps"]))


OPTIMIZERS = [
    OptimizerCase(
        name="Muon",
        choices=RULE | ROUNDING | {"momentum_dtype": [torch.float32, torch.bfloat16]},
        changeable=tuple(RULE),
        shapes=((8, 40), (2, 8, 19)),
        read_state=read_state,
        reference=reference,
        state_dtypes={"momentum": "momentum_dtype"},
        stochastic="stochastic_rounding",
        rounds_inside=True,
        tilelang=True,
    ),
    OptimizerCase(
        name="HybridOptimizer",
        constructor=hybrid_of_adamw,
        tested_apart=("max_grad_norm", "balance_rate", "adamw_betas", "adamw_eps", "overrides"),
        choices=ADAMW | ROUNDING,
        changeable=tuple(ADAMW),
        shapes=((11, 8), (3, 5, 7)),
        read_state=read_moments,
        reference=adamw,
        sparse_on=("eager", "triton", "tilelang"),
        stochastic="stochastic_rounding",
        tilelang=True,
    ),
]
