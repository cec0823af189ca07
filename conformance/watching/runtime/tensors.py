"""Looks at the program's tensors. No override or mode of the user's sees that, and nothing here refers to a tensor.

Torch refuses to swap a tensor that has a weak reference, and an engine may free a parameter's memory at any time.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import has_torch_function_unary

from conformance.watching.runtime.static import attributes_of, class_attribute, is_a, parts_of
from conformance.watching.runtime.torch_private import LOCAL_TENSOR, VERSION, without_dispatch_modes, without_overrides

MOST_PARTS = 16
"""How many items of a container are looked at."""
_EAGER_DEVICES = ("cpu", "cuda", "mps", "xpu")
"""On a lazy device, such as XLA's, even a copy would change what is compiled."""
_TENSOR = torch.Tensor
_PARAMETER = torch.nn.Parameter
_PLAIN_DISPATCH = class_attribute(torch.Tensor, "__torch_dispatch__")
# As `_fact`, for what is asked of every parameter.
_layout_of = class_attribute(torch.Tensor, "layout").__get__
_is_nested = class_attribute(torch.Tensor, "is_nested").__get__
_is_quantized = class_attribute(torch.Tensor, "is_quantized").__get__
_is_cpu = class_attribute(torch.Tensor, "is_cpu").__get__
_is_cuda = class_attribute(torch.Tensor, "is_cuda").__get__


class Stamp(NamedTuple):
    """The identity and the version of a tensor.

    It changes when a tensor is replaced or changed in place, except through `.data` or by a CUDA graph.
    """

    identity: int
    version: int


def first_tensor(value: Any, depth: int = 3) -> torch.Tensor | None:
    """Return the tensor that stands for a batch, or for a call's arguments."""
    kind = type(value)
    if (kind is list or kind is tuple) and value and type(value[0]) is torch.Tensor:  # The usual case, quickly.
        return value[0]
    if is_a(value, torch.Tensor):
        return value  # type: ignore[no-any-return]
    if is_a(value, UserDict):
        value = attributes_of(value).get("data")
    if not depth:
        return None
    for part in islice(parts_of(value) or (), MOST_PARTS):
        if (found := first_tensor(part, depth - 1)) is not None:
            return found
    return None


def tensors_in(value: Any, depth: int = 3) -> list[torch.Tensor]:
    """Return the tensors in a batch, in a call's arguments or in a module's result."""
    return list(find_in(value, lambda part: is_a(part, torch.Tensor), depth))


def find_in(value: Any, is_sought: Callable[[Any], bool], depth: int) -> Iterator[Any]:
    """Yield what is sought among the items and attributes of a value, and among theirs, down to `depth`."""
    if is_sought(value):
        yield value
    elif depth and not any(is_a(value, closed) for closed in (torch.nn.Module, type, ModuleType)):
        parts = parts_of(value) or parts_of(attributes_of(value))
        for part in islice(parts, 4 * MOST_PARTS):
            yield from find_in(part, is_sought, depth - 1)


def shape_of(tensor: torch.Tensor) -> torch.Size | None:
    if type(tensor) is _TENSOR and not has_torch_function_unary(tensor):  # The usual case, at every step.
        return None if tensor.is_nested else tensor.shape
    with without_overrides():
        return None if _fact(tensor, "is_nested") else _fact(tensor, "shape")


def device_of(tensor: torch.Tensor) -> torch.device:
    with without_overrides():
        device: torch.device = _fact(tensor, "device")
    return device


def learns(tensor: torch.Tensor) -> bool:
    """Return whether backward passes leave a gradient on the tensor."""
    if type(tensor) is _PARAMETER and not has_torch_function_unary(tensor):  # A model may have thousands.
        return tensor.requires_grad and tensor.is_leaf and not tensor.is_inference()
    with without_overrides():
        return _fact(tensor, "requires_grad") and _fact(tensor, "is_leaf") and not _TENSOR.is_inference(tensor)


def is_sharded(tensor: torch.Tensor) -> bool:
    return _local(tensor) is not tensor


def version_of(tensor: torch.Tensor) -> int:
    """Return a count of changes in place. Engines change a `DTensor` both as a whole and through its local part."""
    if _is_plain(tensor):
        return int(getattr(tensor, VERSION))
    with without_overrides():
        version: int = 0 if _TENSOR.is_inference(tensor) else _fact(tensor, VERSION)
    if is_sharded(tensor):
        version += version_of(_local(tensor))
    return version


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is _PARAMETER and not has_torch_function_unary(tensor):
        return tensor.grad if tensor.is_leaf else None
    with without_overrides():
        try:
            return _fact(tensor, "grad") if _fact(tensor, "is_leaf") else None
        except RuntimeError:  # A view that an update has outdated, as FSDP1 leaves in place of a parameter.
            return None


def gradient_stamp(tensor: torch.Tensor) -> Stamp | None:
    gradient = gradient_of(tensor)
    return None if gradient is None else Stamp(id(gradient), version_of(gradient))


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Return what is equal only for tensors that view the same memory. It keeps none of that memory alive."""
    with without_overrides():
        if _is_readable(tensor):
            return StorageWeakRef(_TENSOR.untyped_storage(tensor)), _TENSOR.storage_offset(tensor), shape_of(tensor)
    return object()


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor, or this rank's part of it, if its values can be read. Call it in `values.unseen`."""
    kind = type(tensor)
    if kind is _PARAMETER or kind is _TENSOR:
        return tensor if _is_readable(tensor) else None
    local = _local(tensor)
    if local is not tensor:
        return readable(local)
    return _TENSOR.as_subclass(tensor, _TENSOR) if _is_readable(tensor) else None


def copy_some_values(tensor: torch.Tensor | None, count: int = 32) -> torch.Tensor | None:
    """Return a few values from end to end, on the tensor's device, or `None` if it has none that can be read."""
    if tensor is None:
        return None
    tensor = _local(tensor)
    with without_overrides(), without_dispatch_modes():
        if not _is_readable(tensor):
            return None
        tensor = _TENSOR.detach(tensor)
        if not tensor.is_contiguous():  # In the order of memory, flattening mostly copies nothing.
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()
        step = tensor.numel() // count | 1
        return tensor.as_strided([min(count, -(-tensor.numel() // step))], [step]).clone()


def read(values: torch.Tensor | None) -> list[float]:
    """Return what `copy_some_values` has copied. This waits for the device."""
    if values is None:
        return []
    with without_overrides(), without_dispatch_modes():
        on_host = values.cpu()
        return (on_host.abs() if on_host.is_complex() else on_host).double().tolist()


def differ(before: list[float], after: list[float]) -> bool:
    return repr(before) != repr(after)  # As texts, since NaN is not equal to itself.


def read_if_zero(tensor: torch.Tensor | None) -> bool:
    """Return whether the tensor is known to hold only zeros. This waits for the device."""
    if tensor is None:
        return False
    tensor = _local(tensor)
    with without_overrides(), without_dispatch_modes():
        if _fact(tensor, "layout") is torch.sparse_coo:
            tensor = _TENSOR.detach(tensor).coalesce().values()
        return _is_readable(tensor) and not _TENSOR.detach(tensor).any()


def leaves_of(roots: Any) -> list[torch.Tensor]:
    """Return the tensors on which a backward pass from these roots leaves gradients."""
    with without_overrides():
        waiting = [_fact(root, "grad_fn") for root in roots if is_a(root, torch.Tensor)]
    seen = {None}
    leaves = []
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [inner for inner, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves


def _fact(tensor: torch.Tensor, name: str) -> Any:
    """Return one of torch's own attributes of a tensor, past any property that a subclass has under that name."""
    return getattr(_TENSOR, name).__get__(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor can be asked directly, which is quicker."""
    kind = type(tensor)
    return (
        (kind is _PARAMETER or kind is _TENSOR) and not has_torch_function_unary(tensor) and not tensor.is_inference()
    )


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a `DTensor`, and any other tensor as it is."""
    if type(tensor) is _PARAMETER or type(tensor) is _TENSOR:
        return tensor
    slot = class_attribute(type(tensor), LOCAL_TENSOR)
    local: torch.Tensor = slot.__get__(tensor) if type(slot) is MemberDescriptorType else tensor
    return local


def _is_readable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is dense, and has memory of its own. Call it in `without_overrides`."""
    kind = type(tensor)
    is_plain = kind is _PARAMETER or kind is _TENSOR
    if not is_plain and class_attribute(kind, "__torch_dispatch__") is not _PLAIN_DISPATCH:
        return False
    if _layout_of(tensor) is not torch.strided or _is_nested(tensor) or _is_quantized(tensor):
        return False
    try:
        is_eager = _is_cpu(tensor) or _is_cuda(tensor) or _fact(tensor, "device").type in _EAGER_DEVICES
        return is_eager and _TENSOR.untyped_storage(tensor).nbytes() > 0
    except (RuntimeError, NotImplementedError):  # It is one of functorch's wrappers.
        return False
