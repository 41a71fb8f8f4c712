"""The peer's side of the training rows: DDP over gloo, with batch norm left unsynchronized."""

import gc
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

import sparknorm
from sparknorm import nn


def train(path, start, shape, batch, epochs):
    """Each rank reads its own files and keeps them in memory, which spares it any data loader."""

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    table = pq.read_table(
        sorted(Path(path).glob("*.parquet"))[dist.get_rank() :: 2]
    ).combine_chunks()
    x = torch.tensor(table["x"].chunk(0).flatten().to_numpy()).reshape(-1, *shape)
    y = torch.tensor(table["label"].to_numpy())
    model = _torch_copy(sparknorm.load(start))
    model = model.to(memory_format=torch.channels_last) if x.ndim == 4 else model
    model = torch.nn.parallel.DistributedDataParallel(
        model, forward_sync_buffers=False, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
    seconds = []
    for _ in range(epochs):
        started, losses = time.perf_counter(), []
        for rows in torch.randperm(len(x)).split(batch // 2):
            optimizer.zero_grad(set_to_none=False)
            loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    # While the model holds the group, its threads outlive it, and may abort the process at exit.
    del model, optimizer, loss
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
    return seconds, float(np.mean(losses))


def _torch_copy(net):

    layers, images = [], isinstance(net[0], nn.Convolution)
    for layer in net:
        match layer:
            case nn.Linear():
                layers.append(torch.nn.Linear(layer.in_features, layer.out_features))
            case nn.Convolution():
                layers.append(
                    torch.nn.Conv2d(layer.in_channels, layer.out_channels, 3, padding=1, bias=False)
                )
            case nn.BatchNorm():
                layers.append(
                    (torch.nn.BatchNorm2d if images else torch.nn.BatchNorm1d)(layer.num_features)
                )
            case nn.ReLU():
                layers.append(torch.nn.ReLU(inplace=True))
            case nn.MaxPool():
                layers.append(torch.nn.MaxPool2d(2))
            case nn.Flatten():
                layers.append(torch.nn.Flatten())
                images = False
    model = torch.nn.Sequential(*layers)
    model.load_state_dict({k: torch.tensor(v) for k, v in net.parameters().items()}, strict=False)
    return model
