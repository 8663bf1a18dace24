"""Measures what mHC costs a few transformer layers, and the memory that recomputation saves."""

from benchmarks.command import main

if __name__ == "__main__":
    main("model", "python -m benchmarks.model", __doc__)
