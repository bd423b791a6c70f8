"""nnU-Net's trainer, cut down to a minute on a CPU. It knows nothing of sturdyloader."""

import os

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class nnUNetTrainerShort(nnUNetTrainer):
    def initialize(self):
        self.num_epochs = int(os.environ.get("DEMO_EPOCHS", "2"))
        self.num_iterations_per_epoch = int(os.environ.get("DEMO_ITERATIONS", "12"))
        self.num_val_iterations_per_epoch = 2
        super().initialize()

    def train_step(self, batch):
        result = super().train_step(batch)
        print(f"step done, loss {float(result['loss']):.3f}", flush=True)
        return result
