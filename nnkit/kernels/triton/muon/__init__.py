"""Muon's kernels."""
