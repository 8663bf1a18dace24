import torch
from torch.nn import functional as F

import nnkit
from nnkit import functional
from tests.cases import CASES as OPS
from tests.every_module.cases.case import ModuleCase, mask, near_one

VOCABULARY, ROWS = 16, 11
# Large enough to show in the results.
GATE = {"clamp_value": [0.25, 1e-6], "eps": [0.3, 1e-20]}
NORM_WEIGHTS = dict.fromkeys(("weight_hidden", "weight_embed", "norm_weight"), near_one)
CONTEXT = {"mask": True, "document_ids": True, "cache": True}


def context(make, history):
    return {
        "mask": mask(make),
        # Ids recur, and a document that comes back is a new one.
        "document_ids": (make.uniform(*make.lead) < 0.2).cumsum(-1) % 2,
        "cache": nnkit.EngramCache(history, (make.uniform(*make.lead[:-1]) < 0.3).long()),
    }


def advance(cache, history, document_ids):
    if cache is not None:
        cache.history.copy_(history)
        if document_ids is not None and document_ids.shape[-1]:
            cache.document_ids.copy_(document_ids[..., -1])


def hash_inputs(make, settings):
    # -1 is a position that no n-gram reaches past.
    history = make.integers(*make.lead[:-1], settings.max_ngram - 1, 1, low=-1, high=VOCABULARY)
    return {"input_ids": make.integers(*make.lead, high=VOCABULARY)} | context(make, history)


def hash_reference(state, settings, input_ids, mask=None, document_ids=None, cache=None):
    token_map = settings.token_map and torch.tensor(settings.token_map, device=input_ids.device)
    constants = (state["multipliers"], state["vocab_sizes"], nnkit.engram_offsets(state["vocab_sizes"]))
    rows, history = OPS["engram_rows"].definition(
        input_ids, *constants, VOCABULARY, settings.pad_id, token_map, mask, document_ids, *(cache or ())
    )
    advance(cache, history, document_ids)
    return rows


def gate_inputs(make, settings):
    streams, width = settings.streams, settings.hidden_size
    return {"x": make.activation(streams, width), "kv": make.activation((streams + 1) * width), "mask": mask(make)}


def gate_reference(state, settings, x, kv, mask=None, prefix=""):
    weights = (state[prefix + "weight_hidden"], state[prefix + "weight_embed"])
    return functional.engram_gate(x, kv, *weights, settings.clamp_value, settings.eps, mask=mask)


def gate_is_steady(state, settings, x, kv, prefix="", **_):
    """The gate's slope has a factor 1/√|z|, which magnifies noise near 0, and it jumps at the clamp."""
    keys = kv[..., : -x.shape[-1]].unflatten(-1, x.shape[-2:])
    hidden, embed = (each * (each.square().mean(-1, keepdim=True) + settings.eps).rsqrt() for each in (x, keys))
    weight = state[prefix + "weight_hidden"] * state[prefix + "weight_embed"]
    size = (hidden * weight * embed).sum(-1).abs() * x.shape[-1] ** -0.5
    return ((size > 0.05) & ((size - settings.clamp_value).abs() > 0.02)).all(-1)


def engram(clamp_value, eps, **settings):
    layer = nnkit.Engram(**settings)
    layer.gate.clamp_value, layer.gate.eps = clamp_value, eps
    return layer


def engram_inputs(make, settings):
    streams, width, columns = settings.streams, settings.hidden_size, (settings.max_ngram - 1) * settings.heads
    history = make.normal(*make.lead[:-1], 3 * settings.max_ngram * settings.conv, streams * width)
    rows = make.integers(*make.lead, columns, high=ROWS).int()
    return {"x": make.activation(streams, width), "rows": rows} | context(make, history)


def keys_and_value(state, settings, rows):
    found = OPS["engram_lookup"].definition(rows, state["embed.weight"], state.get("embed.scale"), settings.sparse)
    return F.linear(found.to(state["wkv.weight"].dtype), state["wkv.weight"])


def engram_reference(state, settings, x, rows, mask=None, document_ids=None, cache=None):
    kv = keys_and_value(state, settings, rows)
    if not settings.conv:
        return gate_reference(state, settings, x, kv, mask, "gate.")
    weights = [state[key] for key in ("gate.weight_hidden", "gate.weight_embed", "conv.norm_weight", "conv.weight")]
    history, last_document = cache or (None, None)
    out, history = OPS["engram_conv"].definition(
        *(x, kv, *weights, settings.max_ngram, settings.clamp_value, settings.eps),
        mask=mask,
        document_ids=document_ids,
        history=history,
        last_document=last_document,
    )
    advance(cache, history, document_ids)
    return out


def engram_is_steady(state, settings, x, rows, **_):
    return gate_is_steady(state, settings, x, keys_and_value(state, settings, rows), "gate.")


MODULES = [
    ModuleCase(
        name="NgramHash",
        sizes=({"layers": (1, 4), "max_ngram": 3, "heads": 2}, {"layers": (0,), "max_ngram": 4, "heads": 3}),
        choices={
            "vocab_size": [VOCABULARY],
            "table_size": [31, 2**20],
            "pad_id": [5, 2],
            "token_map": [tuple(token * 7 % 11 for token in range(VOCABULARY)), None],
        },
        inputs=hash_inputs,
        options=CONTEXT,
        differentiable=(),
        reference=hash_reference,
        sequential=True,
        outer_dimensions=1,
        tilelang=True,
    ),
    ModuleCase(
        name="EngramGate",
        sizes=({"streams": 2, "hidden_size": 12}, {"streams": 3, "hidden_size": 5}),
        choices=GATE,
        changeable=("clamp_value", "eps"),
        values=NORM_WEIGHTS,
        inputs=gate_inputs,
        options={"mask": True},
        differentiable=("x", "kv"),
        reference=gate_reference,
        steady=gate_is_steady,
        tilelang=True,
    ),
    ModuleCase(
        name="Engram",
        constructor=engram,
        sizes=(
            {"streams": 2, "hidden_size": 12, "max_ngram": 2, "heads": 2, "row_width": 32},
            {"streams": 3, "hidden_size": 5, "max_ngram": 3, "heads": 1, "row_width": 32},
        ),
        choices=GATE
        | {
            "num_rows": [ROWS],
            "conv": [True, False],
            "sparse": [False, True],
            "storage": ["device", "host"],
            "init": ["normal", "identity"],
            "fp8": [False, False, True],
        },
        changeable=("clamp_value", "eps"),
        values=NORM_WEIGHTS
        | {
            "embed.weight": lambda make, shape: make.normal(*shape),
            # The bytes of 1/2, 1 and 2.
            "embed.scale": lambda make, shape: make.integers(*shape, low=126, high=129),
        },
        inputs=engram_inputs,
        options=CONTEXT,
        reference=engram_reference,
        steady=engram_is_steady,
        rounds_inside=True,
        sequential=True,
        tilelang=True,
    ),
]
