"""Fusing the work between a head's GEMMs. Unfused, it takes longer than they do."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_compiled = cache(torch.compile)


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have torch.compile run a function in updates on a GPU. Its tensors have a row for each token, and keep their
    other sizes, so it compiles once."""

    @wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if not (tensors[0].is_cuda and torch.is_grad_enabled()):
            return function(*arguments, **options)
        for each in tensors:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        compiled: Callable[Arguments, Result] = _compiled(function)
        return compiled(*arguments, **options)

    return run
