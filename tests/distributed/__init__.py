"""Scenarios that every rank of a gloo group runs. `tests/test_distributed.py` launches them."""
