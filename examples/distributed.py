"""Data-parallel training: torchrun --standalone --nproc-per-node 2 examples/distributed.py"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torch_geometric.nn import GraphSAGE
from toy import communities

from pyg_prefetch import DeviceHelper, NeighborLoader, PrefetchLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a type, such as cpu; each rank takes its own index")
    parser.add_argument("--save", type=Path, help="a folder for each rank's weights and seeds")
    args = parser.parse_args()

    helper = DeviceHelper(args.device)
    if helper.is_gpu:
        helper.module.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group({"cuda": "nccl", "xpu": "xccl"}.get(helper.device.type, "gloo"))
    torch.manual_seed(dist.get_rank())

    data = communities()
    seeds = data.train_mask.nonzero().flatten()
    shards = DistributedSampler(seeds, drop_last=True)  # equal sizes, so equal numbers of steps
    train = NeighborLoader(data, [10, 10], seeds, batch_size=64, sampler=shards)
    train = PrefetchLoader(train, helper.device, keep_on_host=["input_id"])

    model = DistributedDataParallel(GraphSAGE(data.num_features, 64, 2, 8).to(train.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seen: list[list[list[int]]] = []
    for epoch in range(3):
        shards.set_epoch(epoch)
        seen.append([])
        for batch in train:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            loss = F.cross_entropy(out, batch.y[: batch.batch_size])
            loss.backward()
            optimizer.step()
            seen[-1].append(batch.input_id.tolist())
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss:.3f}")

    if args.save:
        record = {"weights": model.module.state_dict(), "seeds": seen}
        torch.save(record, args.save / f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
