"""torch's operators on the simulated device: each runs its CPU kernel, under CUDA's rules."""

import functools

import torch
from torch import Tensor

from tests.gpu.simulator import copies, memory, module, streams

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
# The host needs their answer, or the size of it.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}

_library = torch.library.Library("aten", "IMPL")
_NO_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def install():
    special = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
        "_copy_from": copies.copy,
        "_to_copy": copies.to_copy,
        "record_stream": lambda tensor, stream: None,
        "_has_compatible_shallow_copy_type": lambda tensor, other: True,  # `.data = moved`
    }
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in (name.removeprefix("aten::") for name in registered if name.startswith("aten::")):
        if name not in special:
            _library.impl(name, functools.partial(_dispatch, name), "PrivateUse1")
    for name, function in special.items():
        _library.impl(name, function, "PrivateUse1")
    _library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    _patch_what_needs_an_allocator()
    Tensor.__setitem__ = _set_item


def _set_item(tensor, index, value, set_item=Tensor.__setitem__):
    """As for CUDA, a number is a tensor on the host, which may then have to be copied."""
    if isinstance(value, int | float) and tensor.device.type == memory.DEVICE_TYPE:
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    set_item(tensor, index, value)


def _patch_what_needs_an_allocator():
    """A device written in Python has none, for itself or for pinned memory."""

    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            made = factory(*args, **kwargs)
            if not pin_memory:
                return made
            if "empty" in factory.__name__ and made.is_cpu:
                return memory.allocate_like(made, pinned=True)
            return pin(made)

        return make

    def pin(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if memory.is_pinned(tensor):
            return tensor
        return memory.allocate_like(torch.empty_like(tensor), pinned=True).copy_(tensor)

    def clone_storage(storage, clone=torch.UntypedStorage.clone):
        if storage.device.type != memory.DEVICE_TYPE:
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    for name in ("empty", "empty_like", "zeros", "ones", "full", "arange", "tensor"):
        setattr(torch, name, pinning(getattr(torch, name)))
    Tensor.pin_memory, Tensor.is_pinned = pin, memory.is_pinned
    Tensor.record_stream = lambda tensor, stream: None
    torch.UntypedStorage.clone = clone_storage


def _empty(size, *, dtype=None, memory_format=None, **options):
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, layout.stride(), dtype=dtype, **options)


def _empty_strided(size, stride, *, dtype=None, device=None, pin_memory=None, layout=None):
    module.set_device(device)
    return memory.allocate(size, stride, dtype or torch.get_default_dtype())


def _resize(tensor, size, *, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    fresh = _empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if offset * tensor.element_size() + fresh.nbytes > storage.nbytes():
        kept = (storage.nbytes() // tensor.element_size() - offset,)
        fresh.as_strided(kept, (1,)).copy_(tensor.as_strided(kept, (1,)))
        storage, offset = fresh.untyped_storage(), 0
    return memory.point(tensor, storage, offset, size, fresh.stride())


@functools.cache
def _describe(name):
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    return base, operator, operator._schema.arguments


def _dispatch(name, /, *args, **kwargs):
    base, operator, parameters = _describe(name)
    if base in _VIEWS:
        return memory.on_cpu_kernel(operator, *args, **kwargs)
    if base in _PRODUCTS and not args[0].is_floating_point():
        raise NotImplementedError(f"{base} is not implemented for {args[0].dtype} on a GPU")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a generator of the device, but found one of the CPU")

    call = _Call(base, counts_masks=not _is_masked_fill(base, args))
    args = [call.to_host(*pair) for pair in zip(args, parameters, strict=False)]
    kwargs = {p.name: call.to_host(kwargs[p.name], p) for p in parameters if p.name in kwargs}
    streams.issue(map(memory.block_of, call.originals.values()))
    if base in _WAITING or (base == "repeat_interleave" and kwargs.get("output_size") is None):
        streams.wait(base)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    if call.has_numbers:
        operator = operator.overloadpacket  # finds the overload that takes them
    with torch._C._ExcludeDispatchKeyGuard(_NO_CPU_AUTOCAST):
        result = _drawing(operator, args, kwargs) if draws else operator(*args, **kwargs)
    for tensor, view in call.resizable:
        memory.host_view(_resize(tensor, view.shape)).copy_(view)
    return call.to_device(result)


class _Call:
    """Translates the arguments and results of one operator."""

    def __init__(self, base, counts_masks):
        self.base, self.counts_masks = base, counts_masks
        self.originals, self.resizable, self.has_numbers = {}, [], False

    def to_host(self, value, parameter):
        if isinstance(value, list):
            return [self.to_host(each, parameter) for each in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            self.has_numbers |= isinstance(value, int | float) and str(parameter.type) == "Tensor"
            return value
        written = parameter.alias_info is not None and parameter.alias_info.is_write
        role = parameter.name if self.base in _INDEXING else None
        is_number = role == "values" and not value.dim() and self.counts_masks
        if value.is_cpu and (role == "indices" or is_number):
            return self.to_host(value.to(memory.DEVICE_TYPE), parameter)
        if value.is_cpu:
            if value.dim() or written or role == "self":
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but `{parameter.name}` of "
                    f"{self.base} is on the CPU"
                )
            return value
        if role == "indices" and value.dtype == torch.bool and self.counts_masks:
            streams.wait("indexing by a mask")
        if written and not value.numel():  # only a tensor of torch's own can grow
            view = torch.empty_like(value, device="cpu")
            self.resizable.append((value, view))
        else:
            view = memory.host_view(value)
        self.originals[id(view)] = value
        return view

    def to_device(self, value):
        if isinstance(value, list | tuple):
            return type(value)(map(self.to_device, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.originals:
            return self.originals[id(value)]
        moved = memory.allocate_like(value)
        memory.host_view(moved).copy_(value)
        return moved


def _is_masked_fill(base, args):
    """`tensor[mask] = number`, which needs no count of the mask."""
    if base != "_index_put_impl_" or (len(args) > 3 and args[3]):
        return False
    indices, value = args[1:3]
    is_number = not isinstance(value, Tensor) or not value.dim()
    return is_number and [index.dtype for index in indices if index is not None] == [torch.bool]


def _drawing(operator, args, kwargs):
    """Run the operator on the device's random numbers."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(module.get_rng_state())
    try:
        return operator(*args, **kwargs)
    finally:
        module.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
