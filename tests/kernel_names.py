"""Every kernel in the source, for the tests that must leave none out."""

import re
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "nnkit/kernels"


def found(backend, pattern):
    return {name for path in (KERNELS / backend).rglob("*.py") for name in re.findall(pattern, path.read_text())}


KERNEL_NAMES = {
    "triton": found("triton", r"@jit_kernel\([^)]*\)\ndef (\w+)"),
    "tilelang": found("tilelang", r"run(?:_over_columns)?\(\s*(_\w+),"),
}
