"""Activations, forward and backward."""
