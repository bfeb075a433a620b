"""Lookups under `torch.compile` and other tracers, as the custom operators `torch.ops.embedloom`.

An operator takes only tensors and plain values. So a module passes its `Handle`, and a lookup
leaves what its backward pass needs under a ticket. An eager lookup skips all this, and its cost.
"""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.nn.anchors import collect_matrix
from embedloom.nn.lookup import Destination, Lookup, destination_of

Shapes = Sequence[Sequence[int]]

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_SETTERS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_CHANGES = {
    method
    for name in dir(Tensor)
    if name in _SETTERS or (name.endswith("_") and not name.startswith("_"))
    if callable(method := getattr(Tensor, name))
}
_numbers = itertools.count(1)
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lookups: dict[int, Lookup] = {}


def is_traced() -> bool:
    """Return whether a tracer is recording the operators that run."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
    )


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *anchors: Tensor) -> Tensor:
        ctx.count = len(anchors)
        return anchors[0].new_empty(1)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return (None,) * ctx.count


class Handle:
    """What a graph knows of a module.

    Attributes:
        number: Names the module in this process. As a tensor, it lets modules share a graph.
        link: Depends on the module's anchors, and has their dtype and device. The backward
            operators return its gradient, which keeps a compiler from dropping them as unused.
    """

    def __init__(self, module: Any) -> None:
        anchors = [table.anchor for table in module.tables.values()]
        frozen = [anchor for anchor in anchors if not anchor.requires_grad]
        with torch.inference_mode(False), torch.enable_grad():
            self.number = torch.tensor(number := next(_numbers), device="cpu")
            _modules[number] = module
            if not anchors or any(anchor.is_inference() for anchor in anchors):
                self.link = torch.empty(1, device="cpu")
                return
            for anchor in frozen:  # They may thaw later.
                anchor.requires_grad_(True)
            self.link = _Link.apply(*anchors)
            for anchor in frozen:
                anchor.requires_grad_(False)


def refuse_export(module: Any) -> None:
    """Raise `InputError` under a tracer whose result is meant to leave the process."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise InputError(
            f"table {next(iter(module.tables))!r} lives in this process, and cannot be traced or "
            "exported: export el.revert(model), which is plain torch and takes the same ids"
        )


def traced_lookup(
    module: Any, input: Any, shapes: Shapes, read_only: bool, clicks: Tensor | None
) -> list[Tensor]:
    """Do `module._untraced(input, read_only, clicks)` in one operator, for outputs of `shapes`."""
    refuse_export(module)
    named = isinstance(input, Mapping)
    numbers = [module.features.index(name) for name in input] if named else []
    tensors, lengths = [], []
    for feature in input.values() if named else [input]:
        is_tuple = isinstance(feature, tuple | list)
        tensors += list(feature) if is_tuple else [feature]
        lengths.append(len(feature) if is_tuple else 0)
    handle, with_grad = module._handle, torch.is_grad_enabled()
    learns = with_grad and module._may_learn(read_only)
    weights_learn = with_grad and any(t is not None and t.requires_grad for t in tensors)
    *outputs, _ = _look_up(
        handle.number,
        handle.link if learns else handle.link.detach(),
        [tensor for tensor in tensors if tensor is not None],
        clicks,
        [tensor is not None for tensor in tensors],
        lengths,
        numbers,
        [size for shape in shapes for size in shape],
        [len(shape) for shape in shapes],
        read_only,
        learns,
        weights_learn,
    )
    return outputs


def _split(values: Sequence[Any], lengths: Sequence[int]) -> list[tuple[Any, ...]]:
    rest = iter(values)
    return [tuple(itertools.islice(rest, length)) for length in lengths]


@torch.library.custom_op("embedloom::look_up", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _look_up(
    number: Tensor,
    link: Tensor,
    tensors: list[Tensor],
    clicks: Tensor | None,
    present: list[bool],
    lengths: list[int],
    features: list[int],
    sizes: list[int],
    ranks: list[int],
    read_only: bool,
    learns: bool,
    weights_learn: bool,
) -> list[Tensor]:
    """Return a lookup's outputs and then its ticket."""
    module, given = _modules[int(number)], iter(tensors)
    parts = _split([next(given) if own else None for own in present], [n or 1 for n in lengths])
    values = [part if length else part[0] for part, length in zip(parts, lengths, strict=True)]
    input = dict(zip([module.features[n] for n in features], values, strict=False)) or values[0]
    ticket = torch.tensor([key := next(_numbers)], device="cpu")

    def run(lookup: Lookup) -> Sequence[Tensor]:
        if learns or weights_learn:
            lookup.prepare_backward(weights_learn)
            _lookups[key] = lookup
            weakref.finalize(ticket.untyped_storage(), _lookups.pop, key)
        return lookup.forward()

    with torch.no_grad():
        request = module._request_of(input)
    with torch.set_grad_enabled(learns):
        outputs = module._look_up(request, read_only, clicks, run)
    return [*(output.to(link.dtype) for output in outputs), ticket]


@_look_up.register_fake
def _(number: Tensor, link: Tensor, *arguments: Any) -> list[Tensor]:
    sizes, ranks = arguments[5:7]
    return [*(link.new_empty(shape) for shape in _split(sizes, ranks)), number.new_empty(1)]


def _collects(module: Any, learning: Sequence[Any]) -> bool:
    """Whether this backward pass is one that leaves gradients with these tables."""
    if not learning:
        return False
    table = learning[0]
    place = list(module.tables.values()).index(table)
    destination = destination_of(module._handle.link.grad_fn.next_functions[place][0], table)
    if destination is Destination.AUTOGRAD:
        raise InputError(
            f"under torch.compile, the gradient of table {table.name!r} cannot go to a hook or to "
            "torch.autograd.grad: call the model that is not compiled"
        )
    return destination is Destination.TABLE


@torch.library.custom_op(
    "embedloom::look_up_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _look_up_backward(
    number: Tensor,
    link: Tensor,
    ticket: Tensor,
    gradients: list[Tensor | None],
    weights: list[Tensor],
) -> list[Tensor]:
    """Hand the tables their gradients. Return the link's, and those of the per-sample weights."""
    lookup = _lookups[int(ticket)]
    learning = list(itertools.compress(lookup.tables, lookup.learning))
    collects = _collects(_modules[int(number)], learning)
    destination = Destination.TABLE if collects else Destination.NOWHERE
    request = lookup.request
    _, *found = lookup.backward(gradients, [bool(weights)] * len(request.weights), destination)
    in_given_order = request.layout.order[list(request.weights)].argsort()
    pairs = zip(in_given_order, weights, strict=False)
    return [torch.zeros_like(link), *(found[n].view(w.shape).to(w.dtype) for n, w in pairs)]


@_look_up_backward.register_fake
def _(number: Tensor, link: Tensor, ticket: Tensor, gradients: Any, weights: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (link, *weights)]


def _keep_for_backward(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    number, link, tensors, *_, weights_learn = inputs
    ctx.set_materialize_grads(False)
    ctx.are_weights = [weights_learn and tensor.is_floating_point() for tensor in tensors]
    ctx.save_for_backward(number, link, output[-1], *itertools.compress(tensors, ctx.are_weights))


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    number, link, ticket, *weights = ctx.saved_tensors
    found = iter(_look_up_backward(number, link, ticket, gradients[:-1], weights))
    of_link = next(found)
    of_tensors = [next(found) if is_weight else None for is_weight in ctx.are_weights]
    rest: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[3:]]
    return None, of_link, of_tensors, *rest


_look_up.register_autograd(_differentiate, setup_context=_keep_for_backward)


class _ReadOnly(Tensor):
    """A compiled graph has a copy of the `weight`, so a change to it must not pass unnoticed."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_getter = isinstance(function, MethodWrapperType)
        changes = not is_getter and function in _CHANGES
        is_slice = function is Tensor.__getitem__ and not _has_tensor(args[1])
        with torch._C.DisableTorchFunctionSubclass():
            if changes and args and isinstance(args[0], _ReadOnly):
                _refuse_change(args[0])
            result = function(*args, **(kwargs or {}))
        is_view = (is_getter or is_slice or function is Tensor.detach) and isinstance(
            result, Tensor
        )
        return result.as_subclass(_ReadOnly) if is_view else result


def _has_tensor(index: Any) -> bool:
    return any(isinstance(part, Tensor) for part in (index if type(index) is tuple else [index]))


def _refuse(weight: Tensor) -> None:
    raise InputError("change a converted module's weight outside of the compiled code")


# As an operator it stops the compiler, which would take a plain `raise` for a graph break.
_refuse_change = torch.library.custom_op("embedloom::refuse_change", _refuse, mutates_args=())
_refuse_change.register_fake(_refuse)


def traced_weight(module: Any, num_rows: int, dim: int) -> Tensor:
    """Return a converted module's `weight` as the result of an operator."""
    refuse_export(module)
    return _weight(module._handle.number, module._handle.link, num_rows, dim).as_subclass(_ReadOnly)


@torch.library.custom_op("embedloom::weight", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _weight(number: Tensor, link: Tensor, num_rows: int, dim: int) -> Tensor:
    table = _modules[int(number)].table
    if len(table.anchor) != num_rows:
        raise InputError(f"set num_embeddings of table {table.name!r} to {len(table.anchor)}")
    return table.anchor.read(range(num_rows)).to(link.dtype)


@_weight.register_fake
def _(number: Tensor, link: Tensor, num_rows: int, dim: int) -> Tensor:
    return link.new_empty((num_rows, dim))


@torch.library.custom_op(
    "embedloom::weight_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _weight_backward(number: Tensor, link: Tensor, gradient: Tensor) -> Tensor:
    module = _modules[int(number)]
    if _collects(module, [module.table] if module.table.anchor.requires_grad else []):
        collect_matrix(module.table, gradient)
    return torch.zeros_like(link)


@_weight_backward.register_fake
def _(number: Tensor, link: Tensor, gradient: Tensor) -> Tensor:
    return torch.empty_like(link)


_weight.register_autograd(
    lambda ctx, gradient: (None, _weight_backward(*ctx.saved_tensors, gradient), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
)
