"""Kernels of the mHC residual streams."""
