import os
from unittest import mock

import pytest

import nnkit


@pytest.fixture
def fresh_libraries(device):
    """accelerate keeps one state for the process. Triton's interpreter would only be slow."""
    state = pytest.importorskip("accelerate.state")
    with nnkit.use_backend("auto" if device.type == "cuda" else "eager"), mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
