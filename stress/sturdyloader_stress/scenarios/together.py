"""What all ranks of a job do at the same time."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from sturdyloader_stress.scenarios.data import Pattern
from sturdyloader_stress.scenarios.faults import kill_along
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario


@scenario(120)
def distributed_kills(stage: Stage) -> str:
    """Workers of the last rank are killed, and all ranks have to stay in step."""
    place, steps = stage.options.place, stage.scaled(100)
    if place.size == 1:
        raise Skipped("it needs several ranks, from srun or torchrun.")
    store, patience = place.connect(f"gloo/{stage.kit.name}", 60), timedelta(seconds=60)
    distributed.init_process_group(
        "gloo", store=store, rank=place.rank, world_size=place.size, timeout=patience
    )
    pattern = Pattern(4 * steps, seed=stage.options.seed + place.rank)
    # It outlives the group. If gloo's thread had to free it, torch 2.1 could deadlock on the GIL.
    total = torch.zeros(4, dtype=torch.int64)

    def in_step() -> Iterator[Any]:
        for batch in pattern.checked(stage.loader(pattern, 4), 4):
            distributed.all_reduce(total.copy_(batch["index"]))
            if not total.equal(batch["index"] * place.size):
                raise Failed("the ranks are at different batches.")
            yield batch

    if place.rank == place.size - 1:
        detail = kill_along(stage, in_step(), stage.random.sample(range(steps - 20), 3))
    else:
        detail = f"{sum(1 for _ in in_step())} batches"
    distributed.destroy_process_group()
    return f"{detail}, in step with {place.size} ranks"
