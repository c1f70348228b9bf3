"""Training steps of whole models with random weights, at sizes around the fusion thresholds."""

import importlib.util
import statistics
import sys
from collections.abc import Callable

import torch
from torch import nn

from normfuse.tools.bench.models import Work, compare
from normfuse.tools.bench.results import OURS
from normfuse.tools.gpu.stage import Stage

_LARGEST_DIFFERENCE = 0.1  # of the largest output, which bfloat16's roundings stay well under


def _encoder(width: int, batch: int, tokens: int) -> Work:
    layer = nn.TransformerEncoderLayer(width, 2, 4 * width, activation="gelu", batch_first=True)
    x = torch.randn(batch, tokens, width, dtype=torch.bfloat16)
    return Work(nn.TransformerEncoder(layer, 2), lambda model: model(x), train=True)


def _llama(width: int, batch: int, tokens: int) -> Work:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=8)
    ids = torch.randint(256, (batch, tokens))
    return Work(transformers.LlamaModel(config), lambda model: model(ids)[0], train=True)


def main(stage: Stage) -> bool:
    models: dict[str, Callable[..., Work]] = {"encoder": _encoder}
    if importlib.util.find_spec("transformers"):
        models["llama"] = _llama
    sizes = [(16, 1, 4)] if stage.dry_run else [(1024, batch, 512) for batch in (16, 2, 64)]
    results, right = stage.results(), True
    for size in sizes:
        for name, build in models.items():
            if not stage.has_time:
                break
            with stage.device:
                work = build(*size)
            work.model.bfloat16()
            title = f"{name}, width {size[0]}, {size[1]}x{size[2]} tokens"
            race = compare(title, work, seconds=0 if stage.dry_run else 0.5)[1]
            results.races.append(race)
            results.save(stage.folder / "models.json")
            difference = race.figures["largest output difference"] / race.figures["largest output"]
            right = right and difference < _LARGEST_DIFFERENCE
            speedup = statistics.median(race.speedups(OURS))
            print(f"{title}: {speedup:.2f}x, and outputs differ by {difference:.1e}")
    return right and bool(results.races)


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
