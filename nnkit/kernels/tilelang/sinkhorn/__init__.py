"""Kernels of the Sinkhorn-momentum optimizer."""
