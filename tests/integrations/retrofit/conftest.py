import pytest

import nnkit


@pytest.fixture(autouse=True)
def no_interpreter(device):
    """The kernels have tests of their own, and Triton's interpreter would only be slow."""
    with nnkit.use_backend("auto" if device.type == "cuda" else "eager"):
        yield
