"""A synthetic CT with compact organs, its plans, and logits like those of a trained network."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK
import torch
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

DATASET = "Dataset001_Synthetic"
STEP = 20  # between the intensities of two labels


class ByIntensity(torch.nn.Conv3d):
    """A network so small that the CPU is as quick with it as a GPU is with a real one."""

    def __init__(self, input_channels, num_classes, **_):
        super().__init__(input_channels, num_classes, 1)
        labels = torch.arange(num_classes).float()
        self.weight.data, self.bias.data = labels.reshape(-1, 1, 1, 1, 1), -(labels**2) / 2


@dataclass(frozen=True)
class Case:
    classes: int = 60
    is_thick: bool = False
    has_regions: bool = False
    scale: float = 1  # of each side

    @property
    def shape(self):
        sides = (64, 450, 450) if self.is_thick else (305, 252, 168)
        return tuple(round(side * self.scale) for side in sides)

    @property
    def spacing(self):
        return [5.0, 0.8, 0.8] if self.is_thick else [1.5, 1.5, 1.5]

    def dataset(self):
        labels = {"background": 0} | {str(n): n for n in range(1, self.classes)}
        description = {"channel_names": {"0": "CT"}, "file_ending": ".nii.gz", "numTraining": 1}
        if self.has_regions:
            labels["last"] = [1, self.classes]
            description["regions_class_order"] = list(range(1, self.classes + 1))
        return description | {"labels": labels}

    def plans(self):
        """The planned voxels are a tenth larger than the case's."""
        stage = {
            "data_identifier": "nnUNetPlans_3d_fullres",
            "preprocessor_name": "DefaultPreprocessor",
            "spacing": [1.1 * each for each in self.spacing],
            "patch_size": [32, 256, 256] if self.is_thick else [128] * 3,
            "normalization_schemes": ["CTNormalization"],
            "use_mask_for_norm": [False],
            "architecture": {
                "network_class_name": "ct_case.ByIntensity",
                "arch_kwargs": {},
                "_kw_requires_import": [],
            },
        }
        for kind, order in ("data", 3), ("seg", 1), ("probabilities", 1):
            options = {"is_seg": kind == "seg", "order": order, "order_z": 0}
            stage[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
            stage[f"resampling_fn_{kind}_kwargs"] = options | {"force_separate_z": None}
        intensities = {"mean": 0, "std": STEP, "percentile_00_5": -50, "percentile_99_5": 3000}
        return {
            "dataset_name": DATASET,
            "plans_name": "nnUNetPlans",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "image_reader_writer": "SimpleITKIO",
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": intensities},
            "configurations": {"3d_fullres": stage},
        }

    def managers(self):
        plans = PlansManager(self.plans())
        return plans, plans.get_configuration("3d_fullres")

    def labels(self, shape, seed=0):
        """Organs with wavy borders, which together fill about a quarter of the volume."""
        draws = torch.Generator().manual_seed(0)
        centers = 1.1 * torch.rand(self.classes - 1, 3, generator=draws) - 0.55
        coarse = torch.randn(1, 1, 16, 16, 16, generator=draws.manual_seed(seed))
        waves = 0.03 * torch.nn.functional.interpolate(coarse, shape, mode="trilinear")[0, 0]
        axes = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in shape), indexing="ij")
        labels = np.empty(shape, np.uint8)
        for out, *plane, wave in zip(labels, *axes, waves, strict=True):
            places = torch.stack(plane, -1).flatten(0, 1) + wave.reshape(-1, 1)
            organs = torch.cdist(places, centers).argmin(1) + 1
            out.ravel()[:] = organs * (places.norm(dim=1) < 0.8)
        return labels

    def logits(self):
        """float16: each class's mask, blurred over three voxels, from -6 to 10, with noise."""
        spacing = self.managers()[1].spacing
        labels = self.labels(tuple(compute_new_shape(self.shape, self.spacing, spacing).tolist()))
        noise = torch.randn(labels.shape, generator=torch.Generator().manual_seed(0)) / 2 - 6
        logits = torch.empty(self.classes, *labels.shape, dtype=torch.float16)
        for label, out in enumerate(logits):
            mask = (labels == label + self.has_regions).view(np.uint8)
            for axis in range(3):
                mask = mask + np.roll(mask, 1, axis) + np.roll(mask, -1, axis)
            out[:] = torch.from_numpy(mask) * (16 / 27) + noise.roll(label * 1009)
        return logits

    def write(self, folder):
        """nnU-Net's raw and preprocessed folders, a model, and a second label map to evaluate."""
        labels = self.labels(self.shape)
        noise = np.random.default_rng(0).integers(-6, 7, self.shape, np.int16)
        image = np.where(labels, labels.astype(np.int16) * STEP, -1000) + noise
        raw, model = Path(folder, "raw", DATASET), Path(folder, "model")
        for path, array in {
            raw / "imagesTr/case_0000.nii.gz": image,
            raw / "labelsTr/case.nii.gz": labels,
            Path(folder, "other.nii.gz"): self.labels(self.shape, seed=1),
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            volume = SimpleITK.GetImageFromArray(array)
            volume.SetSpacing(self.spacing[::-1])
            SimpleITK.WriteImage(volume, str(path))
        (preprocessed := Path(folder, "preprocessed", DATASET)).mkdir(parents=True)
        (model / "fold_0").mkdir(parents=True)
        for place in raw, preprocessed, model:
            (place / "dataset.json").write_text(json.dumps(self.dataset()))
        for path in preprocessed / "nnUNetPlans.json", model / "plans.json":
            path.write_text(json.dumps(self.plans()))
        checkpoint = {
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": "3d_fullres"},
            "network_weights": ByIntensity(1, self.classes).state_dict(),
        }
        torch.save(checkpoint, model / "fold_0/checkpoint_final.pth")
