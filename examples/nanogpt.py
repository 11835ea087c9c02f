"""A GPT in plain PyTorch, which runs on Stretto through one argument of torch.compile.

python examples/nanogpt.py                      # backend="stretto"
python examples/nanogpt.py --backend inductor   # PyTorch alone
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Config(NamedTuple):
    width: int
    heads: int
    layers: int
    vocabulary: int
    length: int
    batch: int


GPT2 = Config(width=768, heads=12, layers=12, vocabulary=50304, length=1024, batch=16)
TINY = Config(width=64, heads=2, layers=1, vocabulary=256, length=32, batch=8)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.qkv(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projections)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(self.mlp_norm(x))
        return y


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.length, config.width)
        self.blocks = nn.Sequential(*[Block(config.width, config.heads) for _ in range(config.layers)])
        self.norm, self.head = (
            nn.LayerNorm(config.width),
            nn.Linear(config.width, config.vocabulary, bias=False),
        )

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Returns only the loss. If it also returned the logits, they would have to be computed whole."""
        x = self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def train(config: Config, device: str, backend: str, steps: int) -> list[float]:
    """Learns the bytes of this file, and returns the loss of each step."""
    torch.manual_seed(0)
    model = GPT(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    compiled = torch.compile(model, backend=backend)

    windows = torch.tensor(list(Path(__file__).read_bytes()), device=device).unfold(0, config.length + 1, 1)
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (config.batch,))]
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"loss {losses[-1]:.3f} after {1e3 * (time.perf_counter() - start):.1f} ms")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="stretto")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    config, device = (GPT2, "cuda") if torch.cuda.is_available() else (TINY, "cpu")
    train(config, device, arguments.backend, arguments.steps)
