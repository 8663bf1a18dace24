"""Sharding plans on torch.distributed."""
