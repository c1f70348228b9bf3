"""Fine-tune a pretrained language model with gradient checkpointing, accelerated and as it was.

    python examples/finetune.py [MODEL] [STEPS]

It needs the `hf` extra, and downloads the model from huggingface.co.
"""

import sys

import torch
import transformers

import normfuse

TEXT = [
    "The ferry leaves the harbour at seven, calls at both islands, and is back before the fog.",
    "In winter the timetable changes: there is one crossing a day, and none at all in a gale.",
]


def losses(name, steps, accelerated):
    # Without dropout, because normfuse's masks are not torch's.
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and type(v) is float})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype="float32")
    if accelerated:
        normfuse.accelerate(model)
    model.gradient_checkpointing_enable()
    model.train()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(TEXT), return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    for _ in range(steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
    transformers.logging.disable_progress_bar()
    with normfuse.use_backend("cpu"):  # which raises if a norm cannot run on the kernels
        ours = list(losses(name, steps, accelerated=True))
    print("step  normfuse     stock")
    for step, pair in enumerate(zip(ours, losses(name, steps, accelerated=False), strict=True), 1):
        print(f"{step:4}  {pair[0]:8.5f}  {pair[1]:8.5f}")
