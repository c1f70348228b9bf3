"""`make demo`: a small Llama's whole training step beside stock's, and then four kernels alone."""

import torch
import transformers

from normfuse.tables import table
from normfuse.tools import machine
from normfuse.tools.bench.grids import Cell
from normfuse.tools.bench.models import Work, compare
from normfuse.tools.bench.present import job_tables
from normfuse.tools.bench.results import Results
from normfuse.tools.bench.run import run
from normfuse.tools.cli.common import show

CPU = torch.device("cpu")
OPERATIONS = ("layer_norm", "rms_norm", "add_rms_norm", "glu")


def whole_job():
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (8, 256))
    work = Work(
        transformers.LlamaForCausalLM(config),
        run=lambda model: model(tokens[:1]).logits,
        train=True,
        loss=lambda model: model(tokens, labels=tokens).loss,
    )
    # `compare` calls normfuse.accelerate on a copy of the model.
    title = "A small Llama's training step on 8x256 tokens, with its loss and AdamW"
    report, race = compare(title, work, noise=True, seconds=8)
    fused = ", ".join(dict.fromkeys(entry.kind for entry in report if entry.applied))
    difference = race.figures["largest output difference"]
    show(next(job_tables(race)), f"Fused: {fused}. Logits differ by at most {difference:.0e}.\n")


def kernels():
    results = Results({})
    cells = [Cell(operation, "float32", 2048, 768) for operation in OPERATIONS]
    run(results, cells, CPU, ["eager"], warm_allocator=True, advance=lambda _: None)
    rows = [
        (cell.operation, *(f"{m.ratio:.1f}x" for m in results.measurements if m.cell == cell))
        for cell in cells
    ]
    title = "Speed-up over torch, on 2048x768 in float32"
    show(table(title, ("kernel", "forward", "forward + backward"), rows))


if __name__ == "__main__":
    torch.manual_seed(0)
    whole_job()
    kernels()
    show(f"On {machine.device_name(CPU)}, {machine.backend_status(CPU)}.")
    show("For your own job: normfuse try MODEL --train --batch 4 --length 512")
