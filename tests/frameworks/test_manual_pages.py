"""The manual's example for each framework, with the real package and a worker killed on the way."""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import (
    environment,
    exact,
    example,
    in_forked_trainer,
    kill_worker,
    on_loopback,
    run,
    write_script,
)

SABOTEUR = str(Path(__file__).with_name("saboteur.py"))


def on_two_ranks(folder, *arguments):
    """Return what sturdyloader served on each rank, and the ranks' warnings."""
    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    variables = environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    done = run(
        on_loopback([*torchrun, SABOTEUR, *arguments]), cwd=folder, env=variables, seconds=400
    )
    return served_in(done.stdout), done.stderr


def on_two_forked_ranks(folder, script):
    """Without torchrun, whose three interpreters take twenty seconds to import their packages."""

    def rank(number):
        ranks = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        store = (folder / "store").as_uri()
        torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
        sys.argv = [SABOTEUR, script]
        runpy.run_path(SABOTEUR)

    def main():
        ranks = [multiprocessing.Process(target=rank, args=(number,)) for number in range(2)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        return [each.exitcode for each in ranks]

    assert in_forked_trainer(main) == [0, 0]


def served_in(output):
    served = [json.loads(line[7:]) for line in output.splitlines() if line[:7] == "served "]
    assert len(served) == 2
    return served


def counts(served):
    return [(rank["batches"], rank["restarts"]) for rank in served]


@pytest.mark.slow
def test_ddp_ends_with_the_weights_of_an_undisturbed_stock_run(tmp_path):
    ours = example("distributed.md")
    stock = ours.replace("DataLoader(", "torch.utils.data.DataLoader(")
    stock = stock.replace(", policy=policy", "")
    served, _ = on_two_ranks(tmp_path, "--spare", write_script(tmp_path, stock))
    assert counts(served) == [(0, 0)] * 2
    undisturbed = exact(torch.load(tmp_path / "weights.pt"))
    (tmp_path / "weights.pt").unlink()
    served, errors = on_two_ranks(tmp_path, write_script(tmp_path, ours))
    assert counts(served) == [(50, 1)] * 2
    assert all(f"rank {rank} on " in errors for rank in range(2))
    assert exact(torch.load(tmp_path / "weights.pt")) == undisturbed


@pytest.mark.slow
def test_lightning_keeps_policy_and_checks_when_it_rebuilds_the_loader(tmp_path):
    served, errors = on_two_ranks(
        tmp_path, write_script(tmp_path, example("libraries.md", number=1))
    )
    assert counts(served) == [(50, 1)] * 2  # half of the batches each, so it was rebuilt
    assert all((rank["checks"], rank["policy"]["on_error"]) == (2, "replace") for rank in served)
    assert "leaving out sample 17" in errors


@pytest.mark.slow
def test_accelerate_is_reached_by_install(tmp_path, capfd):
    import accelerate  # noqa: F401  # once for both ranks

    on_two_forked_ranks(tmp_path, write_script(tmp_path, example("libraries.md", number=3)))
    served = served_in(capfd.readouterr().out)
    assert counts(served) == [(50, 1)] * 2
    assert all(rank["policy"]["on_error"] == "replace" for rank in served)


@pytest.mark.slow
def test_a_monai_bundle_under_torchrun(tmp_path):
    config = write_script(tmp_path, example("libraries.md", "yaml"), "train.yaml")
    served, _ = on_two_ranks(tmp_path, "-m", "monai.bundle", "run", "--config_file", config)
    assert counts(served) == [(20, 1)] * 2
    assert all((rank["checks"], rank["policy"]["hang_timeout"]) == (1, 300) for rank in served)


@pytest.mark.xdist_group("datasets")
def test_monais_batches_are_its_own_and_their_noise_does_not_repeat_after_a_death():
    import monai

    def main():
        page = {"__name__": "__main__"}
        exec(example("libraries.md", number=2), page)
        loader = page["loader"]

        def summary(batch):
            image = batch["image"]
            return exact(image), exact(image.meta), repr(image.applied_operations)

        runs = []
        for each in (loader, monai.data.DataLoader(loader.dataset, batch_size=2, num_workers=2)):
            torch.manual_seed(0)
            runs.append([summary(batch) for batch in each])
        assert runs[0] == runs[1]

        images = []
        for batch in loader:
            images.append(batch["image"])
            if len(images) == 5:
                kill_worker(loader, 0)
        assert all(isinstance(image, monai.data.MetaTensor) for image in images)
        cases = [int(case) for image in images for case in image.meta["case"]]
        assert cases == [case for case in range(40) for _ in range(2)]
        assert len({crop.numpy().tobytes() for image in images for crop in image}) == 80

        from lightning.pytorch.utilities.data import _update_dataloader

        rebuilt = _update_dataloader(loader, torch.utils.data.RandomSampler(loader.dataset))
        assert (rebuilt.checks, rebuilt.policy) == (loader.checks, loader.policy)
        assert rebuilt.collate_fn is monai.data.list_data_collate

    in_forked_trainer(main)
