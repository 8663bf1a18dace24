import torch
from hypothesis import strategies as st

from tests.cases.case import Case, Shape, Variant

# Each pair compiles anew on a GPU. The last has Hopper's own kernels, and two blocks of heads.
HEADS = st.sampled_from([{"heads": h, "head_dim": d} for h, d in [(3, 24), (1, 1), (17, 40), (2, 129), (66, 512)]])
SMALL = {"heads": 3, "head_dim": 24, "keys": 40}
V4 = {"heads": 64, "head_dim": 512, "keys": 4096}
V4_INDEXER = V4 | {"head_dim": 128}
WIDEST = [
    Variant("float32", {"head_dim": 512}, torch.float32, slow=True),
    Variant("widest", {"head_dim": 512}, slow=True),
]


def sizes(*parts, **more):
    drawn = st.tuples(*parts, st.fixed_dictionaries({name: st.sampled_from(each) for name, each in more.items()}))
    return drawn.map(lambda dicts: {name: value for each in dicts for name, value in each.items()})


def with_key_only_channels(sizes):
    extra = sizes.pop("key_only")
    return sizes | {"head_dim": sizes["head_dim"] + extra, "value_dim": sizes["head_dim"]} if extra else sizes


def ascend_and_then_fill(arguments, outputs):
    (chosen,), begin, end = outputs, arguments["begin"][..., None], arguments["end"][..., None]
    assert chosen.dtype == torch.int32
    assert torch.equal(chosen >= 0, torch.arange(chosen.shape[-1], device=chosen.device) < end - begin)
    assert ((chosen == -1) | ((chosen >= begin) & (chosen < end))).all()
    assert ((chosen.diff() > 0) | (chosen[..., 1:] == -1)).all()


CASES = [
    Case.of(
        "sparse_attention",
        sizes(
            HEADS,
            keys=[90, 1, 0],
            listed=[9, 0, 70],
            ranges=[0, 1, 2],
            max_range=[5, 70],
            sinks=[True, False],
            scale=[None, 0.02],
            return_lse=[False],
            key_only=[0, 0, 0, 64],
        ).map(with_key_only_channels),
        SMALL | {"listed": 9, "ranges": 1, "max_range": 5},
        refused=(
            ("max_range", None),
            ("max_range", -1),
            ("scale", 0.0),
            ("value_dim", 25),
            ("return_lse", 1),
            ("ranges", torch.zeros(7, 3, 2, dtype=torch.int32)),
            ("kv", torch.zeros(40, 24, dtype=torch.float16)),
        ),
        follows_autocast=True,
        shapes=[Shape(16384, V4 | {"listed": 512, "ranges": 1, "max_range": 128})],
        variants=[
            Variant(),
            Variant("key-only channels", {"head_dim": 576, "value_dim": 512}, slow=True),
            Variant("float32", {"head_dim": 576, "value_dim": 512}, torch.float32, slow=True),
            Variant("narrow", {"heads": 8, "head_dim": 64}),
        ],
        own_suite=True,
    ),
    Case.of(
        "indexer_topk",
        sizes(HEADS, keys=[90, 1, 0, 300], topk=[7, 1, 100]),
        SMALL | {"topk": 7},
        invariants=ascend_and_then_fill,
        refused=(("topk", 0), ("ratio", 0), ("keys", torch.zeros(40, 24, dtype=torch.float16))),
        follows_autocast=True,
        shapes=[Shape(8192, V4_INDEXER | {"keys": 2048, "topk": 512})],
        variants=[Variant(), *WIDEST],
        own_suite=True,
    ),
    Case.of(
        "indexer_scores",
        sizes(HEADS, keys=[90, 1, 0], listed=[9, 0, 140]),
        SMALL | {"listed": 9},
        follows_autocast=True,
        shapes=[Shape(8192, V4_INDEXER | {"listed": 512})],
        variants=[Variant(), *WIDEST],
        own_suite=True,
    ),
    Case.of(
        "attention_shares",
        sizes(HEADS, keys=[90, 1, 0], listed=[9, 0, 140]),
        SMALL | {"listed": 9},
        follows_autocast=True,
        shapes=[Shape(8192, V4 | {"listed": 512})],
        own_suite=True,
    ),
    Case.of(
        "rotate",
        sizes(
            st.sampled_from([{"head_dim": d, "pairs": p} for d, p in [(24, 4), (2, 1), (130, 0), (512, 32)]]),
            heads=[3, 1],
            eps=[None, 1e-3],
            inverse=[False, True],
        ),
        {"heads": 3, "head_dim": 24, "pairs": 4, "eps": 1e-6},
        per_token=("x", "turns"),
        refused=(("eps", 0.0), ("inverse", None)),
        shapes=[Shape(8192, {"heads": 64, "head_dim": 512, "pairs": 32, "eps": 1e-6})],
        floor=lambda tokens, itemsize, heads, head_dim, **_: tuple(
            passes * tokens * heads * head_dim * itemsize for passes in (2, 5)
        ),
    ),
    Case.of(
        "pool",
        sizes(
            st.sampled_from([{"ratio": r, "blocks": b} for r, b in [(4, 2), (1, 1), (5, 1), (128, 1)]]),
            head_dim=[24, 1, 40],
        ),
        {"head_dim": 24, "ratio": 4, "blocks": 2},
        refused=(("blocks", 0),),
        shapes=[Shape(2048, {"head_dim": 512, "ratio": 4, "blocks": 2})],
        own_suite=True,
    ),
]
