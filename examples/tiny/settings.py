"""Everything that decides a run's losses, and the presets."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int
    layers: int
    heads: int
    streams: int = 4
    experts: int
    top_k: int = 2
    expert_size: int
    engram_layers: tuple[int, ...]
    engram_heads: int
    engram_table_size: int
    engram_row_width: int

    mhc: bool = True
    engram: bool = True
    moe: bool = True
    sinkhorn: bool = True
    muon: bool = True
    host_tables: bool = False

    dtype: str
    batch_size: int
    seq_len: int
    lr: float
    warmup_steps: int
    decay_start: int
    # Checkpoints of format 1 do not record it, and were trained with this value.
    balance_rate: float = 1e-3
    eval_every: int
    eval_batches: int
    seed: int = 0

    def learning_rate(self, step: int) -> float:
        """Warm up, hold, then fall as 1/√step. The run's length plays no part, so a run can be extended."""
        return self.lr * min(step / self.warmup_steps, 1.0, (self.decay_start / step) ** 0.5)


@dataclass(frozen=True)
class Preset:
    """Settings, and the defaults of the flags that a resumed run may change."""

    settings: Settings
    steps: int
    checkpoint_every: int
    sample_bytes: int
    lr_without_muon: float

    def changed(self, **changes: Any) -> Settings:
        rate: dict[str, Any] = {} if changes.get("muon", True) else {"lr": self.lr_without_muon}
        return replace(self.settings, **rate | changes)


PRESETS = {
    "tiny": Preset(
        Settings(
            width=96,
            layers=2,
            heads=3,
            experts=4,
            expert_size=96,
            engram_layers=(1,),
            engram_heads=2,
            engram_table_size=8192,
            engram_row_width=32,
            dtype="float32",
            batch_size=16,
            seq_len=64,
            lr=6e-3,
            warmup_steps=20,
            decay_start=150,
            # At this learning rate the routers' scores outrun a bias that moves by 1e-3.
            balance_rate=1e-2,
            eval_every=50,
            eval_batches=8,
        ),
        steps=500,
        checkpoint_every=100,
        sample_bytes=300,
        lr_without_muon=6e-3,
    ),
    "gpu": Preset(
        Settings(
            width=2048,
            layers=10,
            heads=16,
            experts=8,
            expert_size=1280,
            engram_layers=(1, 5),
            engram_heads=8,
            engram_table_size=32768,
            engram_row_width=64,
            dtype="bfloat16",
            batch_size=8,
            seq_len=1024,
            lr=1.2e-3,
            warmup_steps=30,
            decay_start=300,
            eval_every=50,
            eval_batches=2,
            balance_rate=3e-2,
        ),
        steps=1000,
        checkpoint_every=500,
        sample_bytes=64,
        lr_without_muon=2e-4,
    ),
}
