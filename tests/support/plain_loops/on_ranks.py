"""Runs one of two ranks through loops of each kind, and saves what each case ends with: weights, or a refusal."""

import os
import sys

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import isobatch
from isobatch import fit_to_memory
from isobatch.adapters.plain.loop import LOOP
from support import plain_loops as loops
from support.ranks import avoid_preemption

RANK = int(os.environ.get("RANK", "0"))


def cut(model):
    """Only the first rank is short of memory."""
    return fit_to_memory(model, max_micro_batch=None if RANK else 3)


def own_batches():
    return [(x[RANK::2], y[RANK::2]) for x, y in loops.loader()]


class Centred(nn.Module):
    """Subtracts the mean of all ranks' rows."""

    def forward(self, x):
        total = x.detach().sum(0)
        distributed.all_reduce(total)
        return x - total / loops.BATCH


def with_unused_layer():
    model = loops.Net()
    model.unused = nn.Linear(1, 1)
    return model


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    return loops.train_with_accelerate(accelerator, loops.Net(), cut, loops.BATCH // 4)


def with_fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    return loops.train_with_fabric(fabric, cut(loops.Net()), batch=loops.BATCH // 4, accumulates=True)


def in_ddp(model, **options):
    return loops.train(DistributedDataParallel(model, **options), batches=own_batches())


def with_too_many_rows():
    """The collective's input fits, and its output does not."""
    return fit_to_memory(loops.Net(middle=Centred, width=256), memory_limit="800KiB")(torch.ones(512, 6))


def with_fsdp2():
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    return loops.train(fully_shard(cut(loops.Net()), mesh=mesh))


def with_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    return loops.train(FullyShardedDataParallel(cut(loops.Net()), device_id=torch.device("cpu")))


def with_dtensor():
    from torch.distributed.tensor import distribute_module

    return loops.train(cut(distribute_module(loops.Net(), distributed.init_device_mesh("cpu", (2,)))))


CASES = {
    "accelerate": with_accelerate,
    "fabric": with_fabric,
    "fitted before DDP": lambda: in_ddp(cut(loops.Net())),
    "fitted after DDP": lambda: loops.train(cut(DistributedDataParallel(loops.Net())), batches=own_batches()),
    "an unused layer": lambda: in_ddp(cut(with_unused_layer()), find_unused_parameters=True),
    "a collective that fits": lambda: in_ddp(fit_to_memory(loops.Net(middle=Centred), memory_limit="1GiB")),
    "a collective under a limit on rows": lambda: in_ddp(cut(loops.Net(middle=Centred))),
    "a collective, unpatched": lambda: in_ddp(loops.Net(middle=Centred)),
    "a collective that does not fit": with_too_many_rows,
    "FSDP 1": with_fsdp1,
    "FSDP 2": with_fsdp2,
    "DTensor": with_dtensor,
}


def run(case):
    loops.ROWS_SEEN[:] = [0]
    try:
        return {"weights": case(), "rows": loops.ROWS_SEEN[-1]}
    except (isobatch.UsageError, isobatch.DoesNotFitError) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        LOOP.close()


if __name__ == "__main__":
    avoid_preemption()
    torch.save({name: run(case) for name, case in CASES.items()}, f"{sys.argv[1]}/{RANK}.pt")
    distributed.destroy_process_group()
