"""Every use of torch's private names. Importing it fails, with the remedy, if one has moved."""

import pkgutil

import torch

from sturdyloader.errors import LoaderError

_NAMES = {
    "torch": "_C.DisableTorchFunctionSubclass _tensor._rebuild_from_type_v2 Tensor._indices "
    "Tensor._values Tensor._version autograd._profiler_enabled UntypedStorage._new_shared "
    "autograd._enable_record_function UntypedStorage._shared_incref UntypedStorage._shared_decref",
    "torch.multiprocessing.reductions": "reduce_storage rebuild_storage_filename",
    "torch.utils.data.dataloader": "DataLoader._get_iterator DataLoader._index_sampler "
    "_BaseDataLoaderIter _SingleProcessDataLoaderIter _MultiProcessingDataLoaderIter "
    "_DatasetKind.create_fetcher _sharding_worker_init_fn",
    "torch.utils.data._utils.collate": "collate default_collate default_collate_fn_map",
    "torch.utils.data._utils.pin_memory": "pin_memory",
    "torch.utils.data._utils.worker": "WorkerInfo _generate_state _worker_info",
}


def unsupported(change: str) -> LoaderError:
    return LoaderError(
        f"this release of sturdyloader does not work with torch {torch.__version__}, in which "
        f"{change}. Upgrade sturdyloader, or install an older torch."
    )


def _require_names() -> None:
    for module, names in _NAMES.items():
        for name in names.split():
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError):
                raise unsupported(f"{module}.{name} is gone") from None


_require_names()
