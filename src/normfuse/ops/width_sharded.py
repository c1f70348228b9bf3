"""The plain and add norms, of rows whose columns lie on several ranks.

Each direction has two phases. A rank *measures* its part, the ranks exchange a few floats a row,
and each *applies* the whole row's figures to its part. With w a rank's share of the columns:

    forward     mean = sum(w * its mean)
                variance = sum(w * (its variance + (its mean - mean) ** 2))
    backward    mean(g) = sum(w * its mean(g)), and the same for g * n

`stats` has five planes: rstd, shift, offset, mean(g) and mean(g * n). Forward's measure fills the
first three for its part, with the variance in place of rstd, and backward's the last two. Between
the directions, the fourth holds w.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.ops.add import AddNorm
from normfuse.ops.declaration import Binder, Launcher, Named, Operation, Shape
from normfuse.ops.norm import Norm, Normalized, centered, mean
from normfuse.ops.plain import PlainNorm

_PLANES = 5


@dataclass(frozen=True, kw_only=True)
class WidthSharded(Norm):
    group: dist.ProcessGroup | None = None
    phase: str = "whole"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> Any:
        own = super().validate(function, given, options, out).without_save_output()
        return replace(own, group=options.group)  # type: ignore[call-arg]

    @property
    def planes(self) -> int:
        return _PLANES

    @property
    def tracked(self) -> tuple[str, ...]:
        return ()

    def shape_of(self, per: str, shape: Shape) -> Shape:
        if per == "row":
            return (_PLANES * math.prod(shape[: -len(self.columns)]),)
        return super().shape_of(per, shape)

    def obstacle(self, compiling: bool) -> str | None:
        if compiling:
            return "its ranks' collectives are being compiled"
        # A rank with no columns has to make the collectives that the others make.
        return super(WidthSharded, replace(self, columns=(1,))).obstacle(compiling)

    # ---- With kernels

    def bind(self, binder: Binder, direction: str, names: Sequence[str | None]) -> Launcher:
        if "stats" not in names:  # inference needs them too, between the phases
            launch = self.bind(binder, direction, [*names, "stats"])
            return lambda input, *others: launch(
                input,
                *others,
                input.new_empty(self.shape_of("row", input.shape), dtype=torch.float32),
            )

        def launcher(phase: str, used: Sequence[str | None]) -> Launcher:
            if self.width:
                return binder(replace(self, phase=phase), direction, used)
            return lambda *tensors: None

        # Measuring writes the statistics alone, and h, which is rounded before it is measured.
        unwritten = {"d" + name for name in self.names()} if direction == "backward" else {"y", "n"}
        measure = launcher("measure", [None if name in unwritten else name for name in names])
        apply, place = launcher("apply", names), names.index("stats")
        of_h = {"dinput", "dresidual", "dinput_bias"}.intersection(names)

        def forward(*tensors: Any) -> None:
            stats = tensors[place].zero_().view(_PLANES, -1)
            measure(*tensors)
            self._exchange_moments(stats)
            apply(*tensors)

        def backward(*given: Any) -> None:
            tensors = (*given[:place], given[place].clone(), *given[place + 1 :])
            if of_h:
                stats = tensors[place].view(_PLANES, -1)
                share = stats[3].clone()
                measure(*tensors)
                self._exchange_means(stats[3:], share)
            apply(*tensors)

        return forward if direction == "forward" else backward

    def _exchange_moments(self, stats: Tensor) -> None:
        message = self._message(stats[: 3 if self.center else 1])
        messages = [torch.empty_like(message) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(messages, message, self.group)
        average, variance, width = self._combined(torch.stack(messages))
        stats[0] = 1 / self.deviation(variance.float())
        # As in the kernels, only a mean that exceeds the spread needs two floats.
        stats[1] = torch.where(average * average < variance, 0, average)
        stats[2] = average - stats[1]
        stats[3] = self.width / width

    def _exchange_means(self, means: Tensor, share: Tensor) -> None:
        dist.all_reduce(means[0 if self.center else 1 :].mul_(share), group=self.group)

    def _message(self, moments: Tensor) -> Tensor:
        """Each row's variance, for LayerNorm its shift and offset, and last this rank's width."""
        return torch.cat([moments.flatten(), moments.new_full((1,), self.width)])

    def _combined(self, messages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The whole rows' mean and variance in float64, and their width, from all the messages."""
        moments, widths = messages.double().split([messages.shape[1] - 1, 1], 1)
        widths = widths.detach()
        width = widths.sum()
        if not self.center:
            variance = (widths * moments).sum(0) / width
            return torch.zeros_like(variance), variance, width
        variances, shifts, offsets = moments.tensor_split(3, 1)
        average = (widths * (shifts + offsets)).sum(0) / width
        spreads = variances.clamp(min=0) + (shifts - average + offsets).square()
        return average, (widths * spreads).sum(0) / width, width

    # ---- In torch operations

    def normalize(self, h: Tensor, given: Named) -> Normalized:
        """With derivatives of any order, unless the statistics are given."""
        if given.get("stats") is not None and (self.phase == "apply" or "dy" in given):
            rstd, *means = given["stats"].view(_PLANES, *h.shape[:-1], 1)
            return Normalized((h - means[0] - means[1]) * rstd, 1 / rstd, tuple(means))
        c = h
        shift = offset = variance = zeros = h.sum(-1, keepdim=True) * 0  # of a rank with no columns
        if self.width:
            c, shift, offset = centered(h) if self.center else (c, shift, offset)
            variance = mean(c * c)
        if self.phase == "measure":
            return Normalized(c, 1 / variance, (shift, offset, zeros, zeros))
        message = self._message(torch.stack([variance, shift, offset]) if self.center else variance)
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        slots = torch.nn.functional.pad(message[None], (0, 0, rank, size - 1 - rank))
        average, whole, width = self._combined(_Sum.apply(slots, self.group))
        average, deviation = average.view(shift.shape), self.deviation(whole.view_as(shift).to(h))
        if self.center:
            c = c + (shift.double() - average + offset).to(h.dtype)
        near = average.to(h.dtype)
        means = near, (average - near).to(h.dtype), zeros + self.width / width.to(h.dtype), zeros
        return Normalized(c / deviation, deviation, means)

    def _recovered(self, given: Named) -> tuple[Normalized, Any]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "normfuse: the width-sharded kernels have no second derivative; "
                "for create_graph=True, make the call under use_backend('reference')"
            )
        normalized = self.normalize(saved := given[self.saved], given)
        return normalized._replace(n=saved) if self.saved == "n" else normalized, None

    def affine_backward(self, given: Named) -> dict[str, Tensor]:
        """A rank whose y has no gradient still makes the collective."""
        dy = torch.zeros_like(given[self.saved]) if given["dy"] is None else given["dy"]
        return super().affine_backward({**given, "dy": dy})

    def differentiate(self, g: Tensor, normalized: Normalized, given: Named) -> Tensor:
        n, deviation, _ = normalized
        means = given["stats"].view(_PLANES, *n.shape[:-1], 1)[3:]
        if self.phase != "apply":
            own = torch.stack([g, g * n]).sum(-1, keepdim=True) / max(self.width, 1)
            if self.phase == "measure":
                means.copy_(own)
            else:
                self._exchange_means(own, means[0])
            means = own
        return cast(Tensor, ((g - means[0] if self.center else g) - n * means[1]) / deviation)


def _with_group(options: Any) -> Any:
    """The options of the norm on one rank, and then the group."""
    return collections.namedtuple("Options", [*options._fields, "group"])


@dataclass(frozen=True, kw_only=True)
class ShardedPlainNorm(WidthSharded, PlainNorm):
    NAME = "sharded_plain_norm"
    Options = _with_group(PlainNorm.Options)


@dataclass(frozen=True, kw_only=True)
class ShardedAddNorm(WidthSharded, AddNorm):
    NAME = "sharded_add_norm"
    Options = _with_group(AddNorm.Options)


SHARDED: dict[type[Operation], type[Operation]] = {
    PlainNorm: ShardedPlainNorm,
    AddNorm: ShardedAddNorm,
}


class _Sum(torch.autograd.Function):
    """The sum over ranks, of which every rank makes its own use."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient, ctx.group), None
