"""The Sinkhorn-momentum step. None of its ops is differentiable."""
