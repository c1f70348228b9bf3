"""An accelerated model against its own original forwards, on the user's input."""

import functools
from collections import Counter
from typing import NamedTuple

from torch import nn

from normfuse.accelerate import marks, reporting, walk
from normfuse.accelerate.comparing import differences, trials


class _Figures(NamedTuple):
    output_error: float
    gradient_error: float
    outputs: int  # how many tensors were compared
    gradients: int


class Verification(_Figures):
    """The largest relative L2 difference of any output, and of any gradient.

    `not_run` has the module's name and the kind for all fused code that the input did not reach.
    """

    not_run: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        counts = Counter((reporting.pattern(name), kind) for name, kind in self.not_run)
        lines = [f"not run: {kind} in {name} ({count})" for (name, kind), count in counts.items()]
        return "\n".join([super().__repr__(), *lines])


def verify(model: nn.Module, /, *args: object, **kwargs: object) -> Verification:
    """Run `model(*args, **kwargs)` accelerated and as it was; compare outputs and gradients.

    Raises AssertionError if they differ by more than rounding. The model runs in eval mode, and is
    fused at any size. If it has dropout, it runs once more on training's kernels, dropping nothing.
    Where the two runs drift apart, as in bfloat16, each module is compared on stock's own inputs.
    The model is left as it is; if it is not accelerated, what is checked is `accelerate(model)`.
    """
    modes = {module: module.training for module in walk.checked("verify", model).modules()}
    fused = functools.partial(trials.run, model, args, kwargs)

    def stock() -> trials.Trial:
        with trials.as_stock(model):
            return fused()

    try:
        with walk.rolled_back(model, always=True):
            if not any(map(marks.mark_of, modes)):
                walk.accelerate(model)
            own = {m: marks.Mark(mark) for m in modes if (mark := marks.mark_of(m))}
            for module, mark in own.items():
                vars(module)[marks.MARK], mark.any_size, mark.drops = mark, True, False
            entries = reporting.report(model)
            model.eval()
            expected = stock()
            errors = [differences.judged(model, stock, fused, expected, drops=False)]
            dropping = [mark for mark in own.values() if marks.DROPOUT in _ran(mark)]
            # Each mask takes a seed, which would shift the model's own random numbers.
            if dropping and not expected.is_random:
                for mark in dropping:
                    mark.drops = True
                errors.append(differences.judged(model, stock, fused, expected, drops=True))
    finally:
        for module, training in modes.items():
            module.training = training

    output_error, gradient_error = map(max, zip(*errors, strict=True))
    counts = len(expected.outputs), len(expected.gradients)
    result = Verification(output_error, gradient_error, *counts)
    named = {name: own[module] for name, module in model.named_modules() if module in own}
    kinds = [(e.name, e.kind) for e in entries if e.kind in named.get(e.name, ())]
    result.not_run = (
        *((name, kind) for name, kind in kinds if kind not in _ran(named[name])),
        *(
            (name, marks.DROPOUT)
            for name, m in named.items()
            if marks.DROPOUT in _ran(m) and not m.drops
        ),
    )
    return result


def _ran(mark: marks.Mark) -> set[str]:
    return {finding.kind for finding in mark.findings if finding.is_fused}
