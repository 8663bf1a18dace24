"""A small language model with every kind of parameter, and the plain loop that other libraries' must match."""

import torch
from torch import nn
from torch.nn import functional as F

import nnkit

VOCABULARY, WIDTH, LR, STEPS = 24, 16, 1e-2, 4


class Model(nn.Module):
    def __init__(self, sparse=True, storage="device", dropout=0.0):
        super().__init__()
        self.embed, self.hash = nn.Embedding(VOCABULARY, WIDTH), nnkit.NgramHash(VOCABULARY, 31, heads=1)
        rows = self.hash.num_rows[0]
        self.engram = nnkit.Engram(WIDTH, rows, heads=1, row_width=8, streams=1, sparse=sparse, storage=storage)
        self.norm, self.moe = nn.LayerNorm(WIDTH), nnkit.MoE(WIDTH, 8, 4, 2)
        self.mix, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, scale=None):
        x = self.engram(self.embed(input_ids).unsqueeze(-2), self.hash(input_ids)[0]).squeeze(-2)
        logits = self.head(self.mix(self.dropout(x + self.moe(self.norm(x)))))
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())
        return {"loss": loss if scale is None else loss * scale.mean()}


def new_model(device="cpu", kind=Model, **settings):
    torch.manual_seed(0)
    return kind(**settings).to(device)


def batches(count=2 * STEPS):
    """[count, 2, 8] tokens."""
    return torch.randint(VOCABULARY, (count, 2, 8), generator=torch.Generator().manual_seed(1))


def decay(optimizer):
    """transformers' default schedule."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (STEPS - step) / STEPS)


def new_scaler(device, enabled=True):
    """The default scale would overflow at first."""
    return torch.amp.GradScaler(device.type, 2.0**8, enabled=enabled)


def give_scaler(accelerator, scaler):
    """On a CPU, accelerate would leave out both autocast and the scaler."""
    accelerator.scaler, accelerator.native_amp = scaler, True


def plain_loop(model, optimizer, autocast=None, scaler=None, before_step=lambda: None, scheduled=True):
    """Each step takes two batches. Yields after each."""
    device = next(model.parameters()).device
    schedule, scaler = decay(optimizer), scaler or torch.amp.GradScaler(enabled=False)
    for step in range(STEPS):
        for ids in batches()[2 * step : 2 * step + 2].to(device):
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                loss = model(ids)["loss"]
            scaler.scale(loss / 2).backward()
        before_step()
        scaler.step(optimizer)
        scaler.update()
        if scheduled:
            schedule.step()
        optimizer.zero_grad()
        yield step


def trained(model, optimizer, **settings):
    list(plain_loop(model, optimizer, **settings))
    return model.state_dict()
