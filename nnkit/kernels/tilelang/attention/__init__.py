"""The rotation. The rest of attention is large products, which are left to torch."""
