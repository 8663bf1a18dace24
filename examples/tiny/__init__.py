"""The parts of train_tiny.py: the model, its settings, the text and the run folder."""


class UserError(Exception):
    """A problem that the user can put right. It is shown as one line, without a traceback."""
