"""The host's share of a model's time, on models so narrow that their arithmetic is free.

A GPU's step takes the longer of the host's time and the device's. Whole steps are timed, because
each matrix product empties the caches, and a warm loop over one call would mislead.
"""

import functools
import gc
import importlib
import inspect
import operator
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import accelerate, backends
from normfuse.accelerate.marks import MARK, RAW, Mark, fuse_at_any_size, mark_of
from normfuse.tools.bench import clocks
from normfuse.tools.bench.models import twin
from normfuse.tools.bench.results import OURS, Race
from normfuse.tools.bench.stand_in import DEVICES, Launch, StandInDriver

_CPU = torch.device("cpu")
_LAYERS, _VOCABULARY = 12, 256
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": _VOCABULARY}
_DECODER = {"intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 16}
MODELS: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "qwen3": _DECODER,
    "bert": {"intermediate_size": 128},
    "gpt2": {"n_inner": 128, "bos_token_id": 0, "eos_token_id": 0},
}
_COUNTED_TOKENS, _STEP_TOKENS, _NEW_TOKENS = (32, 128), (2, 4), 4
_RECOMPUTING = f"{OURS}, recomputing"
_ROUNDS, _GPU_ROUNDS, _QUICK_ROUNDS, _STACKED = 300, 60, 3, 32


def narrow(kind: str, layers: int = _LAYERS, head: bool = True, **settings: Any) -> Any:
    """One of MODELS, with random weights."""
    transformers = importlib.import_module("transformers")
    settings = {**_SIZES, **MODELS[kind], "num_hidden_layers": layers, **settings}
    auto = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, auto if head else "AutoModel").from_config(config)


# ---- Counting, which has no noise


def count_calls(run: Callable[[], object], warm: int = 2) -> Counter[str]:
    """The profiler's events in a warm `run()`: "call" for Python's functions, "c_call" for C's."""
    counts: Counter[str] = Counter()

    def count(frame: object, event: str, argument: object) -> None:
        counts[event] += 1

    for _ in range(warm):
        run()
    previous, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # a collection would run other objects' finalizers
    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(previous)
        if collects:
            gc.enable()
    return counts


def calls_a_layer(kind: str, accelerated: bool, event: str = "call") -> int:
    """The calls that one more layer adds to a training forward of 4,096 tokens, with no cache."""
    return _counts_a_layer(kind, accelerated)[event]


def _counts_a_layer(kind: str, accelerated: bool) -> Counter[str]:
    tokens, counts = torch.randint(_VOCABULARY, _COUNTED_TOKENS), []
    for layers in (2, 3):  # the first layer and the last are like no other
        model = narrow(kind, layers, head=False, use_cache=False).train()
        model = accelerate(model) if accelerated else model
        counts.append(count_calls(functools.partial(model, tokens)))
    return counts[1] - counts[0]


def calls(quick: bool) -> list[Race]:
    races = []
    for kind in _kinds(quick):
        stock, ours = (_counts_a_layer(kind, accelerated) for accelerated in (False, True))
        figures: dict[str, float] = {
            "stock Python calls": stock["call"],
            f"{OURS} Python calls": ours["call"],
            "times stock's": ours["call"] / stock["call"],
            "stock calls of C functions": stock["c_call"],
            f"{OURS} calls of C functions": ours["c_call"],
        }
        races.append(Race(f"{kind}, a layer's calls in a training forward", {}, figures))
    return races


# ---- Timing


def decoding(quick: bool) -> list[Race]:
    """Seconds a token, at the shipped settings. BERT has no cache, and only sees one token."""
    races = []
    for kind in _kinds(quick):
        models = _contenders(narrow(kind).eval())
        turns = {name: functools.partial(_decode, model) for name, model in models.items()}
        with torch.no_grad():
            timed = _rounds(turns, quick)
        rounds = {name: [turn / _NEW_TOKENS for turn in each] for name, each in timed.items()}
        races.append(Race(f"{kind}, one token", rounds, {}))
    return races


def _decode(model: Any) -> None:
    token, cache = torch.ones(1, 1, dtype=torch.int64), None
    keyword = _cache_keyword(type(model))  # type: ignore[arg-type]
    for _ in range(_NEW_TOKENS):
        output = model(token) if cache is None else model(token, **{keyword: cache})
        cache = getattr(output, keyword, None)


@functools.cache
def _cache_keyword(kind: Any) -> str:
    """transformers has renamed it, and would warn of the old name in every call."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


class _Stack(nn.Module):
    """Thin linear layers, each followed by some of torch's operators and some norms."""

    def __init__(self, operators: int, norms: int) -> None:
        super().__init__()
        self.fc, self.norm = nn.Linear(64, 64, bias=False), nn.LayerNorm(64)
        self.operators, self.norms, self.factor = operators, norms, torch.ones(64)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(_STACKED):
            x, factor = self.fc(x), self.factor
            for _ in range(self.operators):
                x = x * factor
            for _ in range(self.norms):
                x = self.norm(x)
        return x


def unit_costs(quick: bool, where: str = "on the CPU", device: torch.device = _CPU) -> list[Race]:
    """What one more operator adds to a step, and one more kernel. `accelerate` decides by these."""
    stacks = {"neither": _Stack(0, 0), "operator": _Stack(1, 0), "torch's norm": _Stack(0, 1)}
    stacks["kernel"] = _all_fused(_Stack(0, 1), recomputes=False)
    stacks["recomputed kernel"] = _all_fused(_Stack(0, 1), recomputes=True)
    for stack in stacks.values():
        nn.init.eye_(stack.to(device).fc.weight)
        stack.factor = stack.factor.to(device)
    x, races = torch.randn(*_STEP_TOKENS, 64, device=device), []

    def step(stack: _Stack) -> None:
        if (y := stack(x)).requires_grad:
            y.sum().backward()

    for mode, grad in (("a forward", False), ("a training step", True)):
        with torch.set_grad_enabled(grad):
            turns = {name: functools.partial(step, stack) for name, stack in stacks.items()}
            rounds = _rounds(turns, quick, device)
        bare = rounds.pop("neither")
        added = {name: map(operator.sub, each, bare) for name, each in rounds.items()}
        figures = {f"one {n}, us": 1e6 * statistics.median(t) / _STACKED for n, t in added.items()}
        races.append(Race(f"{mode} {where}", {}, figures))
    return races


def steps(quick: bool) -> list[Race]:
    """For a process of its own, whose CPU tensors then go to Triton as a GPU's would."""
    os.environ["TRITON_INTERPRET"] = "0"
    driver = StandInDriver(DEVICES["sm_90"]).install()
    backends.NATIVE["cpu"] = "triton"
    torch.set_flush_denormal(True)  # no kernel writes its result, so the products read anything
    races = [_step_race(kind, driver, quick) for kind in ("llama", "bert")[: 1 if quick else None]]
    return races + unit_costs(quick, "on the stand-in driver")


def _step_race(kind: str, driver: StandInDriver, quick: bool) -> Race:
    # With dropout, the CPU's attention is many operators, where a GPU's is one.
    settings = {"attention_probs_dropout_prob": 0.0} if kind == "bert" else {"use_cache": False}
    stock = narrow(kind, **settings).train()
    models = {"stock": stock, "stock again": twin(stock), OURS: _all_fused(twin(stock), False)}
    models[_RECOMPUTING] = _all_fused(twin(stock), recomputes=True)
    tokens = torch.randint(_VOCABULARY, _STEP_TOKENS)
    parameters = list(models["stock"].parameters())

    def step(model: Any) -> None:
        model(tokens, labels=tokens).loss.backward()
        for parameter in parameters:
            parameter.grad = None

    rounds = _rounds({name: functools.partial(step, m) for name, m in models.items()}, quick)
    launches: list[Launch] = []
    driver.record = launches.append
    step(models[OURS])
    driver.record = None
    if len(launches) < _LAYERS or backends.failure_on(_CPU):
        raise RuntimeError(f"{kind} made {len(launches)} launches: {backends.failure_on(_CPU)}")
    figures: dict[str, float] = {"launches": len(launches)}
    for name in (OURS, _RECOMPUTING):
        shares = map(operator.truediv, rounds[name], rounds["stock"])
        figures[f"{name} time, as a share of stock's"] = statistics.median(shares)
    return Race(f"{kind}, a training step on the stand-in driver, all fused", rounds, figures)


def _all_fused(model: Any, recomputes: bool) -> Any:
    """At the shipped settings, only tensors of millions of elements are recomputed on a GPU."""
    for module in filter(mark_of, accelerate(model).modules()):
        vars(module)[MARK] = Mark((*mark_of(module), *([] if recomputes else [RAW])))
    fuse_at_any_size(model)
    return model


def _kinds(quick: bool) -> list[str]:
    return list(MODELS)[: 1 if quick else None]


def _contenders(stock: Any) -> dict[str, Any]:
    return {"stock": stock, "stock again": twin(stock), OURS: accelerate(twin(stock))}


def _rounds(turns: clocks.Calls, quick: bool, device: torch.device = _CPU) -> clocks.Rounds:
    clocks.steps(turns, device, seconds=0, least=2)  # which binds and compiles
    count = _ROUNDS if device == _CPU else _GPU_ROUNDS
    return clocks.steps(turns, device, seconds=0, least=_QUICK_ROUNDS if quick else count)
