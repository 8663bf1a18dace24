"""Definitions of compressed sparse attention: the attention, its indexer, pooling and rotation."""
