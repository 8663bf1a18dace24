import torch
from hypothesis import strategies as st

from nnkit.functional.muon.orthogonalize import DEEPSEEK_STEPS
from tests.cases.case import Case, Shape, Variant

ONE, THREE = DEEPSEEK_STEPS[:1], DEEPSEEK_STEPS[-3:]
# The interpreter's time goes by products, so there longer chains are left to tests/muon.
STEPS = st.sampled_from([ONE, THREE, None] if torch.cuda.is_available() else [ONE])
SIDES = st.sampled_from([1, 3, 16, 40])

CASES = [
    Case.of(
        "orthogonalize",
        st.fixed_dictionaries({"width": SIDES, "height": SIDES, "coefficients": STEPS}),
        {"width": 24, "height": 16, "coefficients": ONE},
        per_token=("matrices",),
        refused=(("coefficients", []), ("coefficients", [(1.0, 2.0)]), ("coefficients", [(1.0, 2.0, float("nan"))])),
        shapes=[Shape(128, {"width": 2048, "height": 1536})],
        wide_sizes={"height": 40},
        many_tokens=342,
        variants=[
            Variant(sizes={"width": 512, "height": 256, "coefficients": THREE}),
            Variant("tall", {"width": 128, "height": 256, "coefficients": ONE}, slow=True),
            Variant("float32", {"width": 64, "height": 40, "coefficients": ONE}, torch.float32, slow=True),
        ],
        own_suite=True,
    ),
    Case.of(
        "muon_update",
        st.fixed_dictionaries(
            {
                "width": st.sampled_from([3, 72, 320]),
                "factor": st.sampled_from([0.8, 0.0]),
                "nesterov": st.booleans(),
                "seed": st.sampled_from([None, 7]),
            }
        ),
        {"width": 72, "seed": 7},
        own_suite=True,
    ),
]
