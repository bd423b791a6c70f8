"""The demo's trainer without its plots and final validation, which take most of its time."""

import runpy
from pathlib import Path

import torch

demo = runpy.run_path(str(Path(__file__).parents[3] / "examples/nnunet/trainers/short_trainer.py"))


class nnUNetTrainerShort(demo["nnUNetTrainerShort"]):
    def initialize(self):
        torch.set_num_threads(1)  # the other core is another test's
        self.logger.plot_progress_png = lambda folder: None
        super().initialize()

    def perform_actual_validation(self, *args):
        """Its pools would start two more interpreters. `test_nnunet_pools` runs it."""
