"""Times top-k beside torch.topk, and TopKSampler beside transformers' warpers."""

from benchmarks.command import main

if __name__ == "__main__":
    main("topk", "python -m benchmarks.topk", __doc__)
