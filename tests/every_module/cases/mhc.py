import torch
from torch import nn
from torch.nn import functional as F

import nnkit
from nnkit import functional
from tests.every_module.cases.case import ModuleCase, near_one, without_placement

SIZES = ({"streams": 4, "hidden_size": 8}, {"streams": 3, "hidden_size": 5}, {"streams": 1, "hidden_size": 40})
# Large enough to show in the results, and unlike each other.
EPSILONS = {"eps": [0.03, 1e-6], "norm_eps": [0.4, 1e-6]}
BLOCK = EPSILONS | {"sinkhorn_iters": [2, 3], "init": ["paper", "identity"]}
MIXER = {"sizes": SIZES, "values": {"scale": near_one}, "float32": ("fn", "scale", "base"), "tf32": True}
# Each kind of block in a stack, with the settings that it has to itself. All but the first end a fused run.
BLOCK_KINDS = {"block": {}, "hooked": {}, "own norm_eps": {"norm_eps": 0.9}, "own rounds": {"sinkhorn_iters": 1}}


def branch(weight, bias, x, gain=1.0, extra=False):
    y = gain * F.linear(x, weight, bias).sin()
    return (y, x.cos()) if extra else y


class Branch(nn.Linear):
    """A sublayer with parameters, keyword arguments and an extra output."""

    def forward(self, x, **kwargs):
        return branch(self.weight, self.bias, x, **kwargs)


def block(hidden_size, device=None, dtype=None, **settings):
    placement = {"device": device, "dtype": dtype}
    return nnkit.MHCBlock(Branch(hidden_size, hidden_size, **placement), hidden_size, **settings, **placement)


def idle_hook(module, arguments):
    pass


def stack(kinds, ngram_hash, single_pass, recompute, device=None, dtype=None, **settings):
    width, placement = settings["hidden_size"], {"device": device, "dtype": dtype}
    layers = [
        block(**settings | BLOCK_KINDS[kind], **placement) if kind in BLOCK_KINDS else Branch(width, width, **placement)
        for kind in kinds
    ]
    for kind, layer in zip(kinds, layers, strict=True):
        if kind == "hooked":
            layer.register_forward_pre_hook(idle_hook)
    return nnkit.MHCStack(layers, ngram_hash=ngram_hash, single_pass=single_pass, recompute=recompute)


def streams(make, settings):
    return {"x": make.activation(settings.streams, settings.hidden_size)}


def block_inputs(make, settings):
    return streams(make, settings) | {
        "carried_mix": make.uniform(*make.lead, settings.streams),
        "gain": 0.75,
        "extra": True,
    }


def stack_inputs(make, settings):
    kwargs = [{"gain": 0.75, "extra": True}, None, {"gain": -0.5}][: len(settings.kinds)]
    inputs = streams(make, settings) | {"layer_kwargs": kwargs, "return_extras": True}
    return inputs | ({"pre": make.uniform(*make.lead, settings.streams)} if settings.single_pass else {})


def with_extras(result):
    return (result[0], result[1:]) if isinstance(result, tuple) else (result, ())


def step(state, prefix, settings, x, carried, kwargs):
    """The next streams, the block's own pre and the sublayer's extras."""
    parameters = [state[prefix + name] for name in ("fn", "scale", "base")]
    numbers = [settings[name] for name in ("sinkhorn_iters", "eps", "norm_eps")]
    # One upcast for all three uses, so that backward sums their gradients before it rounds.
    wide = x.to(parameters[0].dtype)
    pre, post, comb = functional.mhc_coefficients(wide, *parameters, *numbers)
    mixed = functional.mhc_pre_apply_mix(wide, pre if carried is None else carried).to(x.dtype)
    y, extras = with_extras(branch(state[prefix + "sublayer.weight"], state[prefix + "sublayer.bias"], mixed, **kwargs))
    return functional.mhc_post(y, wide, post, comb).to(x.dtype), pre, extras


def block_reference(state, settings, x, carried_mix=None, **kwargs):
    x, pre, extras = step(state, "", vars(settings), x, carried_mix, kwargs)
    rest = extras if carried_mix is None else (pre, *extras)
    return (x, *rest) if rest else x


def stack_reference(state, settings, x, layer_kwargs=None, pre=None, return_extras=False):
    if settings.single_pass and pre is None:
        pre = x.new_zeros(x.shape[:-1])
        pre[..., 0] = 1
    extras = []
    for position, kind in enumerate(settings.kinds):
        prefix, kwargs = f"layers.{position}.", (layer_kwargs and layer_kwargs[position]) or {}
        if kind in BLOCK_KINDS:
            x, own_pre, extra = step(state, prefix, vars(settings) | BLOCK_KINDS[kind], x, pre, kwargs)
            pre = own_pre if settings.single_pass else None
        else:
            x, extra = with_extras(branch(state[prefix + "weight"], state[prefix + "bias"], x, **kwargs))
        extras.append(extra)
    rest = [*([pre] if settings.single_pass else []), *([extras] if return_extras else [])]
    return (x, *rest) if rest else x


def expand_reference(state, settings, x):
    in_bfloat16 = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) == torch.bfloat16
    narrows = in_bfloat16 and not settings.keep_dtype and x.dtype != torch.float64
    return functional.mhc_expand(x.bfloat16() if narrows else x, settings.streams)


def head_reference(state, settings, x):
    return functional.mhc_head(x, state["fn"], state["scale"], state["base"], settings.eps, settings.norm_eps)


MODULES = [
    ModuleCase(
        name="MHCExpand",
        constructor=without_placement(nnkit.MHCExpand),
        choices={"streams": [3, 4, 1], "keep_dtype": [False, True]},
        changeable=("streams", "keep_dtype"),
        inputs=lambda make, settings: {"x": make.activation(8)},
        reference=expand_reference,
        tilelang=True,
    ),
    ModuleCase(
        name="MHCBlock",
        constructor=block,
        choices=BLOCK,
        changeable=("eps", "norm_eps", "sinkhorn_iters"),
        inputs=block_inputs,
        options={"carried_mix": False, "gain": True, "extra": True},
        differentiable=("x", "carried_mix"),
        reference=block_reference,
        rounds_inside=True,
        tilelang=True,
        **MIXER,
    ),
    ModuleCase(
        name="MHCStack",
        constructor=stack,
        choices=BLOCK
        | {
            "kinds": [
                ("block", "block", "block"),
                ("block", "hooked", "block"),
                ("block", "not a block", "block"),
                ("block", "own norm_eps"),
                ("own rounds", "block"),
                ("not a block", "hooked"),
            ],
            # A hash needs Engrams, which tests/mhc/test_inputs.py has.
            "ngram_hash": [None],
            "single_pass": [False, True],
            "recompute": [2, None, "auto", 1],
        },
        changeable=("eps", "single_pass", "recompute"),
        inputs=stack_inputs,
        options={"layer_kwargs": True, "pre": True, "return_extras": True},
        differentiable=("x", "pre"),
        reference=stack_reference,
        rounds_inside=True,
        tilelang=True,
        **MIXER,
    ),
    ModuleCase(
        name="MHCHead",
        tilelang=True,
        choices=EPSILONS,
        changeable=("eps", "norm_eps"),
        inputs=streams,
        reference=head_reference,
        **MIXER,
    ),
]
