"""Taking tensors and storages apart."""

from typing import Any, cast

import numpy as np
import torch
from torch.multiprocessing import reductions


def reduce_subclass(tensor: torch.Tensor) -> Any:
    """Return its own reduction, if that is torch's, with a plain tensor in place of the storage."""
    reduced = tensor.__reduce_ex__(5)
    if not isinstance(reduced, tuple) or reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    inner, cls, _, state = reduced[1]
    if inner.__name__ not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return reduced
    with torch._C.DisableTorchFunctionSubclass():
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        plain.requires_grad_(tensor.requires_grad)
    return (reduced[0], (_itself, cls, (plain,), state), *reduced[2:])


def reduce_without_spare_storage(tensor: torch.Tensor) -> Any:
    """For `reducer_override`: a view takes only its own elements along."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        return reduce_subclass(tensor)
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    if is_strided and tensor.untyped_storage().nbytes() > tensor.nbytes:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)
    return NotImplemented


def _itself(value: Any) -> Any:
    return value


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the indices and values of a sparse tensor, coalesced or not."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def share_with_many(storage: torch.UntypedStorage, keep: list[torch.UntypedStorage]) -> Any:
    """Return a reduction of `storage` that any number of processes may open.

    Where torch shares by name, as on macOS and Windows, its own counts on one. After the second
    the memory would lose its name while the trainer still uses it. With this one, the name lasts
    as long as the storage, which is therefore added to `keep`: it may exist only for the pickle.
    """
    rebuild, arguments = reductions.reduce_storage(storage)
    if rebuild is not reductions.rebuild_storage_filename:
        return rebuild, arguments
    cast(Any, storage)._shared_decref()
    keep.append(storage)
    return _open_by_name, arguments


def _open_by_name(*arguments: Any) -> Any:
    storage = reductions.rebuild_storage_filename(*arguments)
    storage._shared_incref()
    return storage


def storage_id(tensor: torch.Tensor) -> int:
    return cast(int, tensor.untyped_storage()._cdata)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def as_array(tensor: torch.Tensor) -> Any:
    """Return a view, without running a subclass's code. It raises if NumPy cannot show one."""
    with torch._C.DisableTorchFunctionSubclass():
        plain = torch.Tensor.detach(tensor).as_subclass(torch.Tensor)
        return np.from_dlpack(plain)  # numpy() would forbid resizing it from now on


def edition(tensor: torch.Tensor) -> object:
    """Return what changes when the tensor is written to, or None if its memory is shared."""
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return None if tensor.is_cpu and tensor.is_shared() else (id(tensor), tensor._version)
    except RuntimeError:  # sparse tensors have no storage, and those for inference no version
        return id(tensor)
