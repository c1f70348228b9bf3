"""What each drop-in interface adds to normfuse's own call, on one row."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

import normfuse
from normfuse.compat import colossalai, ixformer, open_lm, protenix
from normfuse.tools.bench import clocks
from normfuse.tools.bench.results import OURS, Race

_WIDTH = 768


def races(device: torch.device) -> Iterator[Race]:
    x, w = torch.randn(1, _WIDTH, device=device), torch.randn(_WIDTH, device=device)

    def module(kind: Callable[[int], torch.nn.Module]) -> Callable[[], object]:
        return partial(kind(_WIDTH).requires_grad_(False).to(device), x)

    layer, rms = module(normfuse.LayerNorm), module(normfuse.RMSNorm)
    pairs: dict[str, tuple[Callable[[], object], ...]] = {
        "protenix.FusedLayerNorm": (layer, module(protenix.FusedLayerNorm)),
        "protenix.FusedLayerNormAffineFunction": (
            partial(normfuse.layer_norm, x, _WIDTH, w, w),
            partial(protenix.FusedLayerNormAffineFunction.apply, x, w, w, _WIDTH, 1e-5),
        ),
        "ixformer.residual_bias_ln": (
            partial(normfuse.add_layer_norm, x, x, w, w, input_bias=w),
            partial(ixformer.residual_bias_ln, x, x, w, w, w),
        ),
        "open_lm.LayerNorm": (layer, module(open_lm.LayerNorm)),
        "open_lm.LPLayerNorm": (layer, module(open_lm.LPLayerNorm)),
        "open_lm.RmsNorm": (rms, module(open_lm.RmsNorm)),
        "colossalai.LayerNorm1D": (layer, module(colossalai.LayerNorm1D)),
    }
    for name, (ours, adapter) in pairs.items():
        rounds = clocks.wall({OURS: ours, "adapter": adapter}, device, 0.01)
        added = statistics.median(b - a for a, b in zip(*rounds.values(), strict=True))
        yield Race(name, rounds, {"added µs": added * 1e6})
