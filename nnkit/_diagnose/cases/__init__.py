"""Every op's case, by the op's name."""

from nnkit._diagnose.cases import activation, attention, engram, int4, mhc, moe, muon, quant, selection, sinkhorn

CASES = {
    case.name: case
    for family in (mhc, engram, attention, sinkhorn, muon, moe, activation, quant, int4, selection)
    for case in family.CASES
}
# Paths of an op that its own case does not reach. They go by their labels.
CASES |= {case.label: case for case in (engram.FP8_LOOKUP, sinkhorn.SPARSE_STEP)}
