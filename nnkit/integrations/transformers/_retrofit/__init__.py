"""`retrofit`: mHC and Engram in a transformers language model, which keeps its own layer loop and its keys."""
