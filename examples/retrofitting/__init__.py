"""The parts of retrofit.py: the surgery on the model, the command line, the text and the report."""
