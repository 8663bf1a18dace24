"""Measures Engram's large tables: the optimizer's sparse step, and host memory inside the example's model."""

from benchmarks.command import main

if __name__ == "__main__":
    main("engram", "python -m benchmarks.engram", __doc__)
