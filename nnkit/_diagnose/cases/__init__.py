"""Every op's case, by the op's name."""

from nnkit._diagnose.cases import activation, engram, int4, mhc, moe, muon, quant, selection, sinkhorn

CASES = {
    case.name: case
    for family in (mhc, engram, sinkhorn, muon, moe, activation, quant, int4, selection)
    for case in family.CASES
}
