"""The parts of train_tiny.py: the model, its settings, the text, the run folder, the ranks and decoding."""


class UserError(Exception):
    """A problem that the user can put right. It is shown as one line, without a traceback."""
