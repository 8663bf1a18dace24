"""One adapter per peer: `runs(workload)`, and `step(workload, arguments)` on a case's or a grid's arguments.

An adapter converts the arguments to the peer's own layout before anything is timed.
"""
