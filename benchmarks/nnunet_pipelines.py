"""nnU-Net's own loaders and transforms, on synthetic cases that are stored as it stores them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDA5 import (
    nnUNetTrainerDA5,
)
from nnunetv2.utilities.label_handling.label_handling import LabelManager


@dataclass(frozen=True)
class Pipeline:
    """`labels` includes the background."""

    channels: int = 2
    labels: int = 3
    shape: tuple = (200, 200, 200)
    patch: tuple = (128, 128, 128)
    batch_size: int = 2
    has_regions: bool = False  # with an ignore label, and a mask as for brain MRI
    is_cascade: bool = False
    is_validation: bool = False
    elastic: float = 0  # the share of samples that are deformed
    trainer: type = nnUNetTrainer

    def label_manager(self):
        labels = {"background": 0} | {str(n): n for n in range(1, self.labels)}
        if not self.has_regions:
            return LabelManager(labels, None)
        regions = {name: tuple(range(n, self.labels)) if n else 0 for name, n in labels.items()}
        return LabelManager(regions | {"ignore": self.labels}, list(range(1, self.labels)))

    def write_cases(self, folder, count=2):
        (previous := Path(folder, "previous")).mkdir()
        manager, draws = self.label_manager(), torch.Generator().manual_seed(0)
        sampled = manager.foreground_regions if self.has_regions else manager.foreground_labels
        sampled = [*sampled, [-1, *manager.all_labels]] if self.has_regions else sampled
        for case in range(count):
            image, labels = self._volumes(draws)
            places = DefaultPreprocessor._sample_foreground_locations(labels, sampled)
            (blocks, chunks), (label_blocks, label_chunks) = (
                comp_blosc2_params(each.shape, self.patch, each.itemsize)
                for each in (image, labels)
            )
            layout = chunks, blocks, label_chunks, label_blocks
            path = f"{folder}/case{case}"
            nnUNetDatasetBlosc2.save_case(image, labels, {"class_locations": places}, path, *layout)
            if self.is_cascade:
                coarse = np.roll(labels[0], 2, axis=1).clip(0).astype(np.uint8)
                nnUNetDatasetBlosc2.save_seg(
                    coarse, f"{previous}/case{case}", label_chunks[1:], label_blocks[1:]
                )

    def source(self, folder):
        manager, axes = self.label_manager(), len(self.patch)
        is_thin = axes == 3 and max(self.patch) / self.patch[0] > 3
        angles = (-np.pi, np.pi) if is_thin or axes == 2 else (-np.pi / 6, np.pi / 6)
        scales = [[max(0.5**level, 4 / side) for side in self.patch] for level in range(5)]
        options = {
            "is_cascaded": self.is_cascade,
            "foreground_labels": manager.foreground_labels,
            "regions": manager.foreground_regions if self.has_regions else None,
            "ignore_label": manager.ignore_label,
        }
        if self.is_validation:
            drawn, transforms = (
                self.patch,
                self.trainer.get_validation_transforms(scales, **options),
            )
        else:
            drawn = get_patch_size(self.patch, angles, angles, angles, (0.85, 1.25))
            drawn[0] = self.patch[0] if is_thin else drawn[0]
            mirrored, masked = tuple(range(axes)), [self.has_regions] * self.channels
            transforms = self.trainer.get_training_transforms(
                self.patch, angles, scales, mirrored, is_thin, masked, **options
            )
        if self.elastic:
            warp = next(each for each in transforms.transforms if hasattr(each, "p_elastic_deform"))
            warp.p_elastic_deform, warp.elastic_deform_magnitude = self.elastic, (2, 12)
        previous = f"{folder}/previous" if self.is_cascade else None
        cases = nnUNetDatasetBlosc2(str(folder), None, previous)
        arguments = self.batch_size, drawn, self.patch, manager, 0.33
        return nnUNetDataLoader(cases, *arguments, transforms=transforms)

    def _volumes(self, draws):
        """A smooth, noisy image. Each label is one compact organ, and together they fill half."""
        coarse = torch.randn(1, self.channels + 1, 12, 12, 12, generator=draws)
        smooth = torch.nn.functional.interpolate(coarse, self.shape, mode="trilinear")[0]
        image = smooth[1:] + 0.1 * torch.randn(smooth[1:].shape, generator=draws)
        axes = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in self.shape), indexing="ij")
        places = torch.stack(axes, -1) + 0.05 * smooth[0, ..., None]
        centers = 1.4 * torch.rand(self.labels - 1, 3, generator=draws) - 0.7
        organs = torch.stack(
            [torch.cdist(part.reshape(-1, 3), centers).argmin(1) for part in places]
        )
        radius = places.norm(dim=-1)
        labels = (organs.view(self.shape) + 1) * (radius < 1)
        if self.has_regions:
            labels[::7] = self.labels
            labels[radius > 1.3] = -1
        return image.numpy(), labels[None].to(torch.int16).numpy()


PIPELINES = {
    "3 labels": Pipeline(),
    "15 labels": Pipeline(1, 15),
    "100 labels": Pipeline(1, 100),
    "elastic, 3 labels": Pipeline(1, elastic=0.2),
    "elastic, 60 labels": Pipeline(1, 60, elastic=0.2),
    "2d": Pipeline(shape=(60, 360, 360), patch=(320, 320), batch_size=32),
    "anisotropic": Pipeline(shape=(60, 360, 360), patch=(32, 256, 256)),
    "regions": Pipeline(4, 4, has_regions=True),
    "cascade": Pipeline(1, is_cascade=True),
    "DA5": Pipeline(trainer=nnUNetTrainerDA5),
    "validation": Pipeline(is_validation=True),
}
