"""Times the TileLang kernels beside the Triton ones, on a CUDA GPU."""

from benchmarks.command import main

if __name__ == "__main__":
    main("tilelang", "python -m benchmarks.tilelang", __doc__)
