"""A result that a site has left undone, for the next site to fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.private.calls import version


class Deferred:
    """Work that cannot fail and that nobody watches."""

    is_taken = False  # by a site, which has fused it or computed it
    is_shared = False  # whether its variable is read again after that
    _result: Tensor | None = None
    _watched: Sequence[Tensor] = ()
    _state: object = None

    # ---- What each kind supplies

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def compute(self) -> Tensor:
        raise NotImplementedError

    def settle(self) -> Sequence[Tensor] | None:
        """Get ready to wait while a child runs. Gives the tensors to be read later, or None."""
        return None

    def plus(self, other: Any) -> Any:
        """The sum with another value, or None if there is no kernel for it."""
        return None

    # ---- What follows

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_computed(self) -> bool:
        return self._result is not None

    def result(self) -> Tensor:
        if self._result is None:
            self.check()
            self._result = self.compute()
        return self._result

    def watch(self, tensors: Sequence[Tensor]) -> None:
        """A child with hooks or an adapter is about to run, which could change anything."""
        self.check()
        self._watched, self._state = tensors, _state_of(tensors)

    def check(self) -> None:
        if self._watched and _state_of(self._watched) != self._state:
            raise RuntimeError(
                "normfuse: a linear layer, a norm or one of their hooks changed the grad mode, or "
                "another child's result in place; restore() the module that calls them"
            )
        self._watched = ()


def _state_of(tensors: Sequence[Tensor]) -> object:
    return torch.is_grad_enabled(), [t.is_inference() or version(t) for t in tensors]


def computed(value: Any) -> Any:
    return value.result() if isinstance(value, Deferred) else value


def taken(value: Any) -> Any:
    """A site's operand: a real value, or work that is still undone."""
    if not isinstance(value, Deferred):
        return value
    value.is_taken = True
    if value.is_computed:
        return value.result()
    value.check()
    return value


def resolved(value: Any) -> Any:
    """The real value for a variable, unless a site has had the last use of it."""
    if isinstance(value, Deferred) and (value.is_shared or not value.is_taken):
        return value.result()
    return value
