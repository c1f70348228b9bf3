"""Norm modules for one rank of a group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normfuse import modules
from normfuse.distributed import groups
from normfuse.distributed.functions import sequence_parallel, width_sharded
from normfuse.distributed.groups import Group
from normfuse.functional import layer_norm, rms_norm
from normfuse.runtime.private.modules import loading_strictly

Function = TypeVar("Function", bound=Callable[..., Any])

_MODES = ("replicated", "sequence", "width")


class _Held:
    """A group cannot be copied, so a module's copies share it."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> "_Held":
        return self


class _OnRanks(nn.Module):
    def __init__(self, *args: Any, mode: str, group: Group = None, **kwargs: Any) -> None:
        name = type(self).__name__
        if mode not in _MODES:
            raise ValueError(f"{name}: mode is {mode!r}, expected one of {_MODES}")
        super().__init__(*args, **kwargs)
        self.mode, self._held = mode, _Held(groups.checked(name, group))

    @property
    def group(self) -> Group:
        return self._held.group

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _on_ranks(self, function: Function) -> Function:
        if self.mode == "replicated":
            return function
        adapt = sequence_parallel if self.mode == "sequence" else width_sharded
        return adapt(function, self.group)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.mode != "replicated" or groups.rank(self.group) == 0:
            super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        if self.mode == "replicated":
            # Every rank judges the first rank's entries, so all reach the same verdict.
            state_dict = self._entries(state_dict, prefix)
            own = {prefix + name: p for name, p in self.named_parameters(recurse=False)}
            absent = [key for key in own if key not in state_dict]
            extra = [key for key in state_dict if key not in own]
            faults = [_fault(k, state_dict[k], p) for k, p in own.items() if k in state_dict]
            if any(faults) or ((absent or extra) and loading_strictly()):
                missing += absent
                unexpected += extra
                errors += filter(None, faults)
                return
            for key, parameter in own.items():
                if key in state_dict and not parameter.is_meta:
                    state_dict[key] = state_dict[key].to(parameter.device)
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )

    def _entries(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        """This module's entries on the group's first rank, whatever the other ranks were given."""
        message: list[dict[str, Any]] = [{}]
        if groups.rank(self.group) == 0:
            message = [entries_under(state_dict, prefix)]
        if groups.size(self.group) > 1:
            dist.broadcast_object_list(message, group=self.group, group_src=0)
        return message[0]


def entries_under(state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor | str]:
    return {key: _sendable(value) for key, value in state_dict.items() if key.startswith(prefix)}


def _sendable(value: object) -> Tensor | str:
    """The value on the CPU, or else what it is. Raising here would leave other ranks waiting."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return f"a {type(value).__name__}"
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        return "a meta, nested or sparse tensor"
    return value.detach().to("cpu", copy=True)


def _fault(key: str, value: Tensor | str, parameter: Tensor) -> str:
    if isinstance(value, str):
        return f"{key} is {value}, expected a dense tensor"
    if value.shape != parameter.shape:
        shapes = f"{tuple(value.shape)}, expected {tuple(parameter.shape)}"
        return f"size mismatch for {key}: the checkpoint has shape {shapes}"
    return "" if value.is_floating_point() else f"{key} has dtype {value.dtype}, expected a float"


class LayerNorm(_OnRanks, modules.LayerNorm):
    """`normfuse.LayerNorm` with two more keywords, `mode` and `group`.

    Args:
        mode: What each rank holds. "replicated": everything; only the group's first rank saves and
            loads the parameters. "sequence": some rows. "width": some columns, which are then all
            that `normalized_shape` and the parameters cover.
    """

    def forward(self, input: Tensor) -> Tensor:
        norm = self._on_ranks(layer_norm)
        return norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            save_output=self.save_output,
        )


class RMSNorm(_OnRanks, modules.RMSNorm):
    """`normfuse.RMSNorm` with `mode` and `group`, as in `LayerNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return self._on_ranks(rms_norm)(
            x, self.normalized_shape, self.weight, self.eps, save_output=self.save_output
        )
