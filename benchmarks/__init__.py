"""Times nnkit beside eager torch, torch.compile, installed peers and the memory floor. See docs/performance.md."""
