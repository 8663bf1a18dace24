"""Compressed sparse attention."""
