"""The two losses, forward and backward, beside torch's. The baseline is what transformers runs."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import cross_entropy, linear_cross_entropy
from normfuse.tools.bench import clocks, memory
from normfuse.tools.bench.bytes_alone import move
from normfuse.tools.bench.grids import DTYPES
from normfuse.tools.bench.results import BYTES, OURS, Race

Step = Callable[[], Sequence[Tensor]]  # gives the loss and the gradients
_DONATED = f"{OURS}, over the logits"
_TORCH_PIECE = 256  # rows
_ROUNDS = 7


class Logits(NamedTuple):
    rows: int
    classes: int
    dtype: str = "float32"
    softcap: float | None = None
    label_smoothing: float = 0.0


class Head(NamedTuple):
    rows: int
    width: int
    classes: int
    dtype: str = "float32"
    half_ignored: bool = False
    frozen: bool = False


def cells(suite: str, device: torch.device, quick: bool) -> Sequence[Logits | Head]:
    if quick:
        return [Logits(64, 1000)] if suite == "loss" else [Head(64, 32, 1000, half_ignored=True)]
    on_cpu = device.type == "cpu"
    if suite == "head":
        shapes = [(2048, 256, 16032), (1024, 576, 49152)] if on_cpu else [(8192, 2048, 128256)]
        dtype = "float32" if on_cpu else "bfloat16"
        heads = [Head(*shape, dtype, half) for shape in shapes for half in (False, True)]
        return [*heads, heads[0]._replace(frozen=True)]
    more = 1 if on_cpu else 8
    sizes = ((2048, 32000), (1024, 50257), (512, 128256), (256, 262144))
    found = []
    for dtype in ("float32", "bfloat16"):
        plain = [Logits(rows * more, classes, dtype) for rows, classes in sizes]
        found += [*plain, plain[0]._replace(label_smoothing=0.1), plain[-1]._replace(softcap=30.0)]
    return found


def race(cell: Logits | Head, device: torch.device, compile: bool) -> Race:
    torch.manual_seed(0)
    return _logits(cell, device, compile) if isinstance(cell, Logits) else _head(cell, device)


def _logits(cell: Logits, device: torch.device, compile: bool) -> Race:
    rows, classes, dtype, softcap, smoothing = cell
    x = torch.randn(rows, classes, device=device).mul_(3).to(DTYPES[dtype]).requires_grad_()
    target = torch.randint(classes, (rows,), device=device)
    ours = functools.partial(cross_entropy, softcap=softcap, label_smoothing=smoothing)

    def stock(logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.float()
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        return F.cross_entropy(logits, target, label_smoothing=smoothing)

    functions: dict[str, Callable[..., Tensor]] = {"eager": stock}
    if compile:
        torch.compiler.reset()
        functions["compile"] = torch.compile(stock, dynamic=False)
    steps = {n: _step(f, [x], x, target) for n, f in (functions | {OURS: ours}).items()}

    # Each call's gradient serves as the next one's logits, which nobody else then holds.
    spare, anchor = [x.detach().clone()], torch.zeros((), device=device, requires_grad=True)

    def donated() -> Sequence[Tensor]:
        (loss := ours(_Lent.apply(anchor, spare), target)).backward()
        return loss, spare[0]

    def bytes_alone() -> Sequence[Tensor]:
        """Forward reads the logits. Backward reads them again, and writes a new tensor."""
        flat = x.detach().view(-1)
        move([flat], [gradient := torch.empty_like(flat)])
        return flat.view(torch.float32).sum(), gradient

    steps[_DONATED] = donated
    _check(steps)
    rounds = clocks.steps(steps | {BYTES: bytes_alone}, device, 0, _ROUNDS)
    figures = {"times the fastest peer's speed": _over_fastest(rounds, list(functions))}
    figures["time over the bytes alone"] = _ratio(rounds[OURS], rounds[BYTES])
    options = [f"{name} {value}" for name, value in list(cell._asdict().items())[3:] if value]
    return Race(", ".join([f"cross_entropy {dtype} {rows}x{classes}", *options]), rounds, figures)


class _Lent(torch.autograd.Function):
    """Takes its result out of a list, and puts the gradient there."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, spare: list[Tensor]) -> Tensor:
        ctx.spare = spare
        return spare.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.spare.append(gradient)
        return None, None


def _head(cell: Head, device: torch.device) -> Race:
    rows, width, classes, dtype, half_ignored, frozen = cell
    x = torch.randn(rows, width, device=device).to(DTYPES[dtype]).requires_grad_()
    weight = torch.randn(classes, width, device=device).mul_(width**-0.5).to(x.dtype)
    target = torch.randint(classes, (rows,), device=device)
    if half_ignored:  # as the prompts of eight samples are
        target.view(8, 2, -1)[:, 0] = -100
    leaves = [x] if frozen else [x, weight.requires_grad_()]

    functions: dict[str, Callable[..., Tensor]] = {
        "eager": lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target)
    }
    if options := getattr(torch.nn, "LinearCrossEntropyOptions", None):  # from torch 2.13
        pieces = options(batch_chunk_size=min(rows, _TORCH_PIECE), chunking_method=None)
        functions["torch in pieces"] = functools.partial(F.linear_cross_entropy, options=pieces)
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        fused = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerFusedLinearCrossEntropyLoss()
        functions["liger"] = lambda x, weight, target: fused(weight, x, target)
    every = functions | {OURS: linear_cross_entropy}
    steps = {name: _step(function, leaves, x, weight, target) for name, function in every.items()}
    _check(steps)
    rounds = clocks.steps(steps, device, 0)
    figures = {"times the fastest peer's speed": _over_fastest(rounds, list(functions))}
    figures |= {f"{n} peak, MiB": memory.peak_bytes(s, device) / 2**20 for n, s in steps.items()}
    words = [f"linear_cross_entropy {dtype} {rows}x{width}, {classes} classes"]
    words += ["half ignored"] * half_ignored + ["frozen head"] * frozen
    return Race(", ".join(words), rounds, figures)


def _step(function: Callable[..., Tensor], leaves: list[Tensor], *arguments: Tensor) -> Step:
    return lambda: (loss := function(*arguments), *torch.autograd.grad(loss, leaves))


def _check(steps: dict[str, Step]) -> None:
    """That every contender computes the same thing. `normfuse check` judges accuracy."""
    expected = steps["eager"]()
    for name, step in list(steps.items())[1:]:
        for got, want in zip(step(), expected, strict=True):
            if not (got - want).norm() <= 0.02 * want.norm():
                raise ArithmeticError(f"{name} differs from eager")


def _ratio(times: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def _over_fastest(rounds: clocks.Rounds, peers: list[str]) -> float:
    return min(_ratio(rounds[name], rounds[OURS]) for name in peers)
