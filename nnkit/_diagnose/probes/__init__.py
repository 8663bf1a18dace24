"""Every op's probe, by the op's name."""

from nnkit._diagnose.probes import activation, engram, int4, mhc, moe, quant, selection, sinkhorn

PROBES = {
    probe.name: probe
    for family in (mhc, engram, sinkhorn, moe, activation, quant, int4, selection)
    for probe in family.PROBES
}
