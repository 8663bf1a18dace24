"""For the few cases in which torch and transformers give no sign of what they are doing, but for who calls."""

import sys
import traceback


def is_called_from(function: str) -> bool:
    """Whether a Python function of this name is under way in this thread."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe()))
