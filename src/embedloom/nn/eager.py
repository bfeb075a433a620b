"""Keeps functions out of `torch.compile` without importing it, which is as slow as torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Decorate a function so that `torch.compile` breaks its graph around calls to it."""
    guarded = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        may_compile = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (guarded if may_compile else function)(*args, **kwargs)

    return cast(Function, call)
