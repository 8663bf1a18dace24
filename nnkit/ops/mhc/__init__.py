"""Manifold-constrained hyper-connections: n residual streams of width d, mixed per token."""
