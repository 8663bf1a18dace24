"""Every op's case, by the op's name."""

from nnkit._diagnose.cases import activation, attention, engram, int4, mhc, moe, muon, quant, selection, sinkhorn

CASES = {
    case.name: case
    for family in (mhc, engram, attention, sinkhorn, muon, moe, activation, quant, int4, selection)
    for case in family.CASES
}
