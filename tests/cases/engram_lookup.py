import torch
from hypothesis import strategies as st

from tests.cases.case import WIDTHS, Case, Shape

CASES = [
    Case.of(
        "engram_lookup",
        # Few rows make runs of equal ids that span the backward's chunks.
        st.fixed_dictionaries(
            {"columns": st.sampled_from([1, 2]), "num_rows": st.sampled_from([1, 7, 500]), "row_width": WIDTHS}
        ),
        {"columns": 2, "num_rows": 11, "row_width": 72},
        per_token=("rows",),
        refused=(("sparse", 1), ("table", torch.empty(2**31 + 1, 1, device="meta"))),
        shapes=[Shape(8192, {"columns": 24, "num_rows": 2**20, "row_width": 256})],
        floor=lambda tokens, itemsize, columns, num_rows, row_width: (
            2 * tokens * columns * row_width * itemsize,
            (3 * tokens * columns + num_rows) * row_width * itemsize,
        ),
    )
]
