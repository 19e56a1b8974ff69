"""Two ranks train a model that changes its buffers, in both orders of wrapping, beside an eager twin."""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(520, 520), nn.BatchNorm1d(520), nn.SiLU(inplace=True)) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def train(rank, meeting_place):
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = Model().double()

    def parallel(module):
        return DistributedDataParallel(module, bucket_cap_mb=1)

    twins = [
        parallel(copy.deepcopy(model)),
        torch.compile(parallel(copy.deepcopy(model)), backend="stridewise"),
        parallel(torch.compile(model, backend="stridewise")),
    ]
    for rows in (8, 12, 20):
        x = torch.randn(rows, 520, dtype=torch.float64)
        for twin in twins:
            twin(x).backward()
        eager, *compiled = ([*(p.grad for p in twin.parameters()), *twin.buffers()] for twin in twins)
        torch.testing.assert_close(compiled, [eager, eager])
    if rank == 0:
        print(counters["aot_autograd"]["ok"])
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
