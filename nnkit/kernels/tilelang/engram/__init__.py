"""Kernels of the Engram memory."""
