"""An nnU-Net trainer that uses sturdyloader's augmenter directly."""

import os
from unittest import mock

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from sturdyloader import NonDetMultiThreadedAugmenter, Policy


class nnUNetTrainerSturdy(nnUNetTrainer):
    def get_dataloaders(self):
        workers = get_allowed_n_proc_DA()
        # Let nnU-Net build its data loaders without starting workers of its own.
        with mock.patch.dict(os.environ, nnUNet_n_proc_DA="0"):
            training, validation = super().get_dataloaders()
        fewer = workers // 2 or min(workers, 1)
        return self.supervised(training, workers), self.supervised(validation, fewer)

    def supervised(self, unthreaded, workers):
        augmenter = NonDetMultiThreadedAugmenter(
            unthreaded.data_loader,
            unthreaded.transform,
            workers,
            num_cached=6,
            pin_memory=self.device.type == "cuda",
            policy=Policy(hang_timeout=300),
        )
        next(augmenter)  # start the workers now, as nnU-Net does
        return augmenter
