"""Says what to write for torch's arguments that tables and their optimizers do not take."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_RENORMALIZE = "tables do not renormalize rows, so normalize the output"
_ONE_KERNEL = "there is one implementation, so leave it out"
_ADVICE = {
    "num_embeddings": "a table needs no size, so leave it out",
    "embedding_dim": "write dim=",
    "sparse": "a table's gradient is always sparse, so leave it out",
    "max_norm": _RENORMALIZE,
    "norm_type": _RENORMALIZE,
    "scale_grad_by_freq": "el.optim.Adagrad gives frequent keys smaller steps",
    "_weight": "write el.convert(nn.Embedding.from_pretrained(rows, freeze=False))",
    "weight_decay": "write el.optim.AdamW(model, weight_decay=...), or FTRL's l2=",
    "momentum": "write el.optim.Adam(model), whose momentum is lazy",
    "fused": _ONE_KERNEL,
    "foreach": _ONE_KERNEL,
}


def check_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise `TypeError` for a keyword that is not known, with what to write in its place."""
    for name in given:
        if name not in known:
            advice = _ADVICE.get(name, f"it takes {', '.join(known)}")
            raise TypeError(f"{owner} has no argument {name!r}: {advice}")


def explains_arguments(usage: str) -> Callable[[Function], Function]:
    """Decorate an `__init__`, so that a call that does not fit it is told `usage`.

    In `usage`, `{0}` is the name of the class.
    """

    def decorate(init: Function) -> Function:
        signature = inspect.signature(init)
        is_open = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())

        @functools.wraps(init)
        def checked(self: Any, *args: Any, **kwargs: Any) -> None:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError as error:
                name, known = type(self).__name__, list(signature.parameters)[1:]
                check_keywords(name, () if is_open else kwargs, known)
                raise TypeError(f"{name}: {error}. {usage.format(name)}") from None
            init(self, *args, **kwargs)

        return cast(Function, checked)

    return decorate
