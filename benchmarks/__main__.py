"""Times every op that has benchmark shapes, and stacks of mHC blocks."""

from benchmarks.command import main

main("ops", "python -m benchmarks", __doc__)
