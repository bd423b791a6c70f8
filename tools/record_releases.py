"""Rewrites the table of code that is known to be unedited, from the releases below.

    python tools/record_releases.py [FOLDER]

pip unpacks each release that FOLDER does not hold yet. Before you add a release, compare the
kernels with it. A new kernel needs the modules of all that it skips in `MODULES`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sturdyloader.nnunet.recognition.releases import TABLE, definitions_in, digest

RELEASES = {
    "nnunetv2": "2.2.1 2.3.1 2.4 2.4.1 2.4.2 2.5.1 2.5.2 2.6.0 2.6.2 2.6.3 2.6.4 2.7.0 2.8.0 2.8.1",
    "batchgeneratorsv2": "0.1.1 0.2 0.2.1 0.2.3 0.3.0 0.3.2 0.3.3 0.3.4 0.3.5 0.3.6",
    "batchgenerators": "0.25 0.25.1 0.25.2 0.25.3 0.25.4 0.25.5",
    "acvl_utils": "0.2 0.2.1 0.2.2 0.2.3 0.2.4 0.2.5 0.2.6",
    "totalsegmentator": "2.15.0 2.16.0 2.17.0 2.18.0",
}
MODULES = """
    acvl_utils.cropping_and_padding.bounding_boxes
    batchgenerators.augmentations.utils
    batchgeneratorsv2.helpers.fft_conv
    batchgeneratorsv2.helpers.scalar_type
    batchgeneratorsv2.transforms.base.basic_transform
    batchgeneratorsv2.transforms.intensity.contrast
    batchgeneratorsv2.transforms.intensity.gamma
    batchgeneratorsv2.transforms.nnunet.random_binary_operator
    batchgeneratorsv2.transforms.nnunet.seg_to_onehot
    batchgeneratorsv2.transforms.noise.gaussian_blur
    batchgeneratorsv2.transforms.noise.median_filter
    batchgeneratorsv2.transforms.spatial.low_resolution
    batchgeneratorsv2.transforms.spatial.spatial
    batchgeneratorsv2.transforms.utils.compose
    batchgeneratorsv2.transforms.utils.cropping
    batchgeneratorsv2.transforms.utils.deep_supervision_downsampling
    batchgeneratorsv2.transforms.utils.nnunet_masking
    batchgeneratorsv2.transforms.utils.pseudo2d
    batchgeneratorsv2.transforms.utils.random
    batchgeneratorsv2.transforms.utils.remove_label
    batchgeneratorsv2.transforms.utils.seg_to_regions
    nnunetv2.evaluation.evaluate_predictions
    nnunetv2.inference.data_iterators
    nnunetv2.inference.export_prediction
    nnunetv2.preprocessing.cropping.cropping
    nnunetv2.preprocessing.preprocessors.default_preprocessor
    nnunetv2.preprocessing.resampling.default_resampling
    nnunetv2.preprocessing.resampling.no_resampling
    nnunetv2.training.dataloading.data_loader
    nnunetv2.training.dataloading.nnunet_dataset
    nnunetv2.utilities.helpers
    nnunetv2.utilities.label_handling.label_handling
    totalsegmentator.nnunet_runtime_patches
"""


def unpacked(package, version, folder):
    home = folder / f"{package}-{version}"
    if not home.exists():
        options = ["--quiet", "--no-deps", "--no-compile", "--target", home]
        pip = [sys.executable, "-m", "pip", "install", *options, f"{package}=={version}"]
        subprocess.run(pip, check=True)
    return home


def digests_of(module, folder):
    package, found = module.partition(".")[0], set()
    for version in RELEASES[package].split():
        path = unpacked(package, version, folder).joinpath(*module.split(".")).with_suffix(".py")
        if path.exists():
            found |= {digest(*each) for each in definitions_in(path.read_bytes()).items()}
    return " ".join(sorted(found))


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        digests = {module: digests_of(module, folder) for module in MODULES.split()}
    table = {"versions": RELEASES, "digests": digests}
    TABLE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
