"""Accelerate rebuilds every loader that it prepares."""

import pytest
import torch
from sources import Accident, Noisy, kill
from support import exact, in_forked_trainer, needs, seed_everything

from sturdyloader import BadBatch, DataLoader, LoaderError, Policy

pytestmark = [needs("accelerate", "torchdata"), pytest.mark.filterwarnings("ignore")]


def test_a_prepared_loader_keeps_its_checks_and_policy_and_gives_the_stock_batches(tmp_path):
    def trainer():  # importing Accelerate here would slow every later fork
        from accelerate import Accelerator, DataLoaderConfiguration

        def epoch(loader):
            seed_everything()
            return exact(list(loader))

        def is_not_9(batch):
            return 9 not in batch["index"]

        accelerator = Accelerator(cpu=True)
        stock = accelerator.prepare(torch.utils.data.DataLoader(Noisy(), 4, True, num_workers=2))
        dataset = Noisy(accident=Accident(tmp_path, kill, {9}))
        ours = accelerator.prepare(DataLoader(dataset, 4, True, num_workers=2))
        assert epoch(ours) == epoch(stock)
        assert (ours.stats().restarts, hasattr(stock, "stats")) == (1, False)

        checked = DataLoader(Noisy(), 4, num_workers=1, checks=[is_not_9])
        prepared = accelerator.prepare(checked)
        for loader in prepared, accelerator.skip_first_batches(prepared, 1):
            with pytest.raises(BadBatch, match="sample 9"):
                list(loader)
        checked.policy = Policy(on_error="skip")
        assert sum(len(batch["index"]) for batch in accelerator.prepare(checked)) == 21

        stateful = DataLoaderConfiguration(use_stateful_dataloader=True)
        with pytest.raises(LoaderError, match="would not run its checks"):
            Accelerator(cpu=True, dataloader_config=stateful).prepare(checked)

    in_forked_trainer(trainer)
