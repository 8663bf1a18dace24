"""Muon's step. None of its ops is differentiable."""
