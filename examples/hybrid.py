"""Trains a small hybrid of Mamba-3, Gated DeltaNet and attention to recall the values of keys it has seen.

python examples/hybrid.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stretto
from stretto.recurrent import Mamba3, causal_conv1d, chunk_gated_delta_rule, gated_rms_norm

WIDTH, HEADS, KEYS = 32, 2, 8
SIZE = WIDTH // HEADS


class GatedDeltaNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project_in = nn.Linear(WIDTH, 4 * WIDTH + 2 * HEADS, bias=False)
        self.taps = nn.Parameter(torch.randn(3 * WIDTH, 4) / 2)
        self.log_rates, self.gain = nn.Parameter(torch.full((HEADS,), -3.0)), nn.Parameter(torch.ones(SIZE))
        self.project_out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed, gate, decay, beta = self.project_in(x).split([3 * WIDTH, WIDTH, HEADS, HEADS], -1)
        q, k, v = (
            causal_conv1d(mixed, self.taps, activation="silu")[0].unflatten(-1, (3, HEADS, SIZE)).unbind(2)
        )
        out, _ = chunk_gated_delta_rule(
            q,
            k,
            v,
            decay,
            beta,
            A_log=self.log_rates,
            use_gate_in_kernel=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        return self.project_out(gated_rms_norm(out, gate.view(out.shape), self.gain).flatten(2))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project_in, self.project_out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project_in(x).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        return self.project_out(stretto.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2 * KEYS, WIDTH), nn.Linear(WIDTH, KEYS)
        self.mixers = nn.ModuleList(
            [GatedDeltaNet(), Mamba3(WIDTH, d_state=8, expand=1, headdim=SIZE), Attention()]
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for mixer in self.mixers:
            x = x + mixer(F.rms_norm(x, [WIDTH]))
        return self.head(F.rms_norm(x, [WIDTH]))


def problems(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Each lists every key with a random value, and then asks for the keys in another order."""
    keys, asked = torch.rand(2, count, KEYS, device=device).argsort()
    values = torch.randint(KEYS, (count, KEYS), device=device)
    pairs = torch.stack([keys, KEYS + values.gather(1, keys)], -1).flatten(1)
    return torch.cat([pairs, asked], 1), values.gather(1, asked)


def train(steps: int, device: str) -> list[float]:
    model = Hybrid().to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(steps):
        tokens, answers = problems(16, device)
        loss = F.cross_entropy(model(tokens)[:, -KEYS:].flatten(0, 1), answers.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    for step, each in list(enumerate(train(301, "cuda" if torch.cuda.is_available() else "cpu")))[::50]:
        print(f"step {step:3}: loss {each:.3f}")
