"""The parts of retrofit.py: the command line, the text and the report."""
