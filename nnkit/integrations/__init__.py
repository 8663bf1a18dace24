"""Joins nnkit to other libraries, each of which loads on first use."""
