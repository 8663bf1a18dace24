"""Muon's step."""
