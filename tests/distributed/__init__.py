"""Scenarios that every rank of a gloo group runs. `tests/distributed/test_ranks.py` launches them."""
