"""Trains a compiled model under DistributedDataParallel, and checks each step's gradients against eager's.

Two ranks run on this machine, and talk through gloo on the loopback interface. Needs: pip install torch
"""

import copy
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

RANKS, STEPS = 2, 3


class Classifier(nn.Module):
    """Dynamo compiles nothing of a bare `nn.Sequential` under DistributedDataParallel."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(512, 512), nn.LayerNorm(512), nn.Linear(512, 512)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(x + nn.functional.gelu(self.norm(self.first(x))))


def train(rank: int, meeting_place: str) -> None:
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    eager = Classifier()
    # Dynamo splits the graph at each bucket, so that communication overlaps the backward pass.
    parallel = DistributedDataParallel(copy.deepcopy(eager), bucket_cap_mb=1)
    model = torch.compile(parallel, backend="stridewise", options={"strict": True})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, eager)]
    x, y = torch.randn(64, 512), torch.randint(512, (64,))

    for step in range(STEPS):
        nn.functional.cross_entropy(model(x[rank::RANKS]), y[rank::RANKS]).backward()
        loss = nn.functional.cross_entropy(eager(x), y)  # The whole batch, in one process.
        loss.backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, with eager's gradients")
    if rank == 0:
        print(f"Dynamo split the model into {counters['aot_autograd']['ok']} compiled graphs")
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "store").as_uri(),), RANKS)
