"""Writing nnU-Net's files."""

import zipfile
from typing import Any

import numpy as np


def savez_compressed(file: Any, *args: Any, **arrays: Any) -> None:
    """NumPy's function and format, with ISA-L's deflate. zlib takes minutes for probabilities."""
    try:
        from isal import isal_zlib
    except ImportError:  # it comes with the `nnunet` extra
        return np.savez_compressed(file, *args, **arrays)
    if args or not (isinstance(file, str) and file.endswith(".npz")) or "allow_pickle" in arrays:
        return np.savez_compressed(file, *args, **arrays)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # zipfile has no public way to choose the library.
                vars(member)["_compressor"] = isal_zlib.compressobj(wbits=-15)
                np.lib.format.write_array(member, np.asanyarray(array))
    return None
