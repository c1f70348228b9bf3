"""A tensor-parallel block, checked against the same block in one process.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

Tokens arrive split between the ranks, so the first norm is sequence parallel. The up-projection
splits the hidden width, so the second norm is width sharded: neither gathers its input.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import normfuse


class Block(nn.Module):
    def __init__(self, width=256, hidden=1024):
        super().__init__()
        self.norm = normfuse.RMSNorm(width)
        self.up = nn.Linear(width, hidden)
        self.hidden_norm = normfuse.LayerNorm(hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.hidden_norm(nn.functional.gelu(self.up(self.norm(x)))))


def shard_parameters(name, module, mesh):
    for key, parameter in module.named_parameters():
        setattr(module, key, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0)])))


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    alone = Block().to(device)
    x = torch.randn(4, 16 * ranks, 256, device=device)

    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    block = parallelize_module(copy.deepcopy(alone), mesh, plan)
    distribute_module(block.hidden_norm, mesh, shard_parameters)

    y, expected = block(distribute_tensor(x, mesh, [Shard(1)])).full_tensor(), alone(x)
    y.square().mean().backward()
    expected.square().mean().backward()
    torch.testing.assert_close(y, expected)
    for ours, theirs in zip(block.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-4, atol=1e-7)
    if dist.get_rank() == 0:
        print(f"{ranks} ranks on {device} agree with one process, in outputs and gradients")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
