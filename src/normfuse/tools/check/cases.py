"""The table of accuracy cases."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch import bfloat16 as bf16
from torch import float16 as f16
from torch import float32 as f32

import normfuse
from normfuse.ops.curves import ACTIVATIONS
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.ops.glu import FUNCTIONS
from normfuse.tools.check import internal
from normfuse.tools.check.oracle import excesses

OPERANDS = {
    "layer_norm": ("input", "weight", "bias"),
    "rms_norm": ("input", "weight"),
    "add_layer_norm": ("input", "residual", "input_bias", "weight", "bias"),
    "add_rms_norm": ("input", "residual", "input_bias", "weight"),
    "channel_layer_norm": ("input", "weight", "bias"),
    "channel_rms_norm": ("input", "weight"),
    "gated_rms_norm": ("input", "gate", "weight"),
    "adaptive_layer_norm": ("input", "scale", "shift"),
    "adaptive_rms_norm": ("input", "scale", "shift"),
    "glu": ("gate", "up"),
    "rotary": ("input", "cos", "sin"),
    "rotary_layer_norm": ("input", "cos", "sin", "weight", "bias"),
    "rotary_rms_norm": ("input", "cos", "sin", "weight"),
    "group_norm": ("input", "weight", "bias"),
    "add_adaptive_layer_norm": ("input", "residual", "input_bias", "scale", "shift"),
    "add_adaptive_rms_norm": ("input", "residual", "input_bias", "scale", "shift"),
    "cross_entropy": ("input",),
    "linear_cross_entropy": ("input", "weight", "bias"),
    # In internal.py.
    "activation": ("input", "bias"),
    "packed_glu": ("input",),
    "clamped_glu": ("input",),
    "scaled_add": ("input", "residual", "bias", "scale"),
    "probed_gated_rms_norm": ("input", "gate", "weight"),
    "probed_channel_layer_norm": ("input", "weight", "bias"),
}

# Each gives a tensor's values other strides or another address.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda t: t,
    "sliced": lambda t: torch.cat([t, t, t], -1).chunk(3, -1)[1],
    "padded": lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "heads": lambda t: t if t.ndim < 3 else t.transpose(-3, -2).contiguous().transpose(-3, -2),
    "channels_last": lambda t: t if t.ndim < 3 else t.movedim(1, -1).contiguous().movedim(-1, 1),
}
TABLES = ("cos", "sin")  # the kernels give these no gradient, so a case has them frozen


@dataclass(frozen=True)
class Case:
    """One call on random data, with its gradients."""

    group: str
    function: str
    shape: tuple[int, ...]
    dtype: torch.dtype = f32
    options: Mapping[str, Any] = field(default_factory=dict)
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # operands of another type
    without: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()  # operands that require no gradient
    loss: str = "yh"  # the outputs that get a gradient
    layout: str = "dense"
    dims: int = 1
    residual_shape: tuple[int, ...] | None = None  # or that of scale and shift, or of the tables
    mean: float = 0.5
    spread: float = 1.0
    constant_gradient: float | None = None
    # A result of a few sums could cancel by chance, and then no bound holds. A mean prevents that.
    gradient_mean: float = 0.0
    scale_shape: tuple[int, ...] | None = None  # of scale and shift, beside a residual
    input_scale_shape: tuple[int, ...] | None = None  # an add norm then has that operand
    quantized: torch.dtype | None = None  # no operand then requires a gradient
    classes: int = 50  # of a linear head
    ignored: float = 0.25  # the share of a loss's labels

    @property
    def operands(self) -> tuple[str, ...]:
        more = () if self.input_scale_shape is None else ("input_scale",)
        return tuple(name for name in (*OPERANDS[self.function], *more) if name not in self.without)

    @property
    def callee(self) -> Callable[..., Any]:
        home = normfuse if self.function in normfuse.__all__ else internal
        function: Callable[..., Any] = getattr(home, self.function)
        return normfuse.quantized(function, self.quantized) if self.quantized else function

    def __str__(self) -> str:
        plain = Case(self.group, self.function, self.shape, self.dtype)
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != getattr(plain, k)]
        words = [self.function, "x".join(map(str, self.shape)), str(self.dtype), *changed]
        return " ".join(words).replace("torch.", "").replace("'", "")

    def build(
        self, device: torch.device, seed: int = 0
    ) -> tuple[dict[str, Any], list[Tensor | None]]:
        """The call's arguments by name, and the incoming gradients of y and h."""
        generator = torch.Generator(device).manual_seed(seed)

        def random(
            shape: tuple[int, ...], dtype: torch.dtype, mean: float, spread: float
        ) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device)
            return LAYOUTS[self.layout](values.mul_(spread).add_(mean).to(dtype))

        dim = 1 if self.function == "group_norm" else self.options.get("dim")
        normalized = self.shape[-self.dims :] if dim is None else (self.shape[dim],)
        residual_shape = self.shape if self.residual_shape is None else self.residual_shape
        recipes = {
            "input": (self.shape, self.mean, self.spread),
            "residual": (residual_shape, 0.0, self.spread),
            "input_bias": (normalized, 0.0, self.spread / 2),
            "weight": (normalized, 1.0, 0.1 if self.options.get("save_output") else 0.3),
            "bias": (normalized, 0.0, 0.5),
            "gate": (self.shape, 0.0, 2.0),
            "scale": (self.scale_shape or residual_shape, 0.0, 1.0),
            "shift": (self.scale_shape or residual_shape, 0.0, 0.5),
            "input_scale": (self.input_scale_shape or (), 0.5, 1.0),
            "up": (self.shape, self.mean, self.spread),
            **dict.fromkeys(TABLES, (residual_shape, 0.0, 0.7)),
        }
        if self.function == "linear_cross_entropy":
            recipes["weight"] = ((self.classes, self.shape[-1]), 0.0, self.shape[-1] ** -0.5)
            recipes["bias"] = ((self.classes,), 0.0, 0.5)
        arguments = dict(self.options)
        for name in self.operands:
            shape, mean, spread = recipes[name]
            tensor = random(shape, self.dtypes.get(name, self.dtype), mean, spread)
            arguments[name] = tensor.requires_grad_(name not in self.frozen and not self.quantized)
        natural = arguments[OPERANDS[self.function][0]].dtype
        for name in {"residual", "scale", "shift", "up", "input_scale", *TABLES} & set(
            self.operands
        ):
            natural = torch.promote_types(natural, arguments[name].dtype)
        if self.function == "group_norm":
            arguments.setdefault("num_groups", 2)
        if self.function in ("layer_norm", "rms_norm"):
            arguments["normalized_shape"] = normalized

        shape = self.shape
        if self.function.endswith("cross_entropy"):
            arguments["target"], natural = self._labels(device, generator), f32
            shape = shape[:-1] if self.options.get("reduction") == "none" else ()
        if "residual" in arguments:
            shape = tuple(torch.broadcast_shapes(shape, residual_shape))
        if self.function in ("packed_glu", "clamped_glu"):
            shape = (*shape[:-1], shape[-1] // 2)
        grads: list[Tensor | None] = [None, None]
        for index, (output, option) in enumerate((("y", "out_dtype"), ("h", "sum_dtype"))):
            if (
                output in self.loss
                and not self.quantized
                and (output == "y" or self.options.get("return_sum"))
            ):
                dtype = self.options.get(option, natural)
                if "target" in arguments and not shape:
                    grads[index] = torch.tensor(1.7, device=device)
                elif self.constant_gradient is None:
                    grads[index] = random(shape, dtype, self.gradient_mean, 1.0)
                else:
                    grads[index] = random((), dtype, self.constant_gradient, 0.0).expand(shape)
        return arguments, grads

    def _labels(self, device: torch.device, generator: torch.Generator) -> Tensor:
        """The first row has the last class, and the last row the first."""
        classes = self.shape[-1] if self.function == "cross_entropy" else self.classes
        rows = math.prod(self.shape[:-1])
        labels = torch.randint(classes, (rows,), generator=generator, device=device)
        ignored = torch.rand(rows, generator=generator, device=device) < self.ignored
        labels[ignored] = self.options.get("ignore_index", -100)
        labels[-1:], labels[:1] = 0, classes - 1
        labels = labels.view(self.shape[:-1])
        return LAYOUTS[self.layout](labels) if labels.ndim else labels

    def run(self, device: torch.device, seed: int = 0) -> dict[str, float]:
        """Each result's error as a share of the allowed error."""
        return excesses(self.callee, *self.build(device, seed))


def _table() -> Iterator[Case]:
    pre_norm = {"return_sum": True}
    forms: list[tuple[str, dict[str, Any]]] = [
        ("layer_norm", {}),
        ("rms_norm", {}),
        ("add_layer_norm", {}),
        ("add_rms_norm", pre_norm),
    ]
    for function, options in forms:
        for dtype in KERNEL_DTYPES:
            for shape in ((301, 16), (3, 13, 128), (9, 833), (5, 4096), (3, 40000)):
                yield Case("types", function, shape, dtype, options)

    for index, width in enumerate((7, 31, 33, 64, 384, 1536, 8192, 16384, 32768, 65537, 300_001)):
        for step, (function, options) in enumerate(forms[index % 2 :: 2]):
            shape = (min(37, 2 + 50_000 // width), width)
            yield Case(
                "widths", function, shape, KERNEL_DTYPES[(index + step) % 3], options, mean=3
            )
    for function, options in forms:
        # With a negligible eps, the input gradient of such a row is all cancellation.
        yield Case(
            "widths", function, (40, 1), f32, {**options, "eps": 1.0}, mean=2, gradient_mean=1
        )
        yield Case("shapes", function, (96,), f32, options)
        yield Case("shapes", function, (2, 0, 96), f32, options)
    yield Case("shapes", "layer_norm", (4, 3, 5, 7), dims=3)
    yield Case("shapes", "rms_norm", (6, 8, 40), bf16, dims=2, layout="transposed")
    for residual_shape in ((96,), (5, 96), (3, 1, 96), (2, 3, 5, 96)):
        yield Case("shapes", "add_layer_norm", (3, 5, 96), residual_shape=residual_shape)
    yield Case("shapes", "add_rms_norm", (1, 1, 5, 96), residual_shape=(5, 96))
    yield Case("shapes", "add_rms_norm", (30, 5, 12), residual_shape=(30, 5, 1))

    for layout in list(LAYOUTS)[1:-1]:
        yield Case("strides", "layer_norm", (3, 5, 96), layout=layout)
        yield Case("strides", "add_rms_norm", (3, 5, 96), bf16, pre_norm, layout=layout)
    yield Case("strides", "add_layer_norm", (3, 40000), f16, pre_norm, layout="padded")

    for width in (16, 833, 4096, 70000):
        yield Case("range", "layer_norm", (6, width), mean=1e4)
    for function, options in forms:
        yield Case("range", function, (6, 200), f32, options, spread=1e15 / 4, loss="y")
        yield Case("range", function, (6, 200), f32, options, mean=0, spread=1e-5)
    yield Case("range", "layer_norm", (6, 768), f16, mean=1000)
    yield Case("range", "add_layer_norm", (6, 768), bf16, mean=100)

    float_parameters = {"input_bias": f32, "weight": f32, "bias": f32}
    yield Case("rows", "layer_norm", (4096, 768), bf16, {}, float_parameters, constant_gradient=1)
    yield Case("rows", "layer_norm", (32768, 32), bf16)
    yield Case("rows", "layer_norm", (70001, 24), constant_gradient=0.1)
    yield Case("rows", "add_layer_norm", (3001, 256))
    yield Case("rows", "add_rms_norm", (67, 20000), f32, pre_norm)

    for function, options in forms:
        for dtype in (bf16, f16):
            yield Case("mixed", function, (9, 200), dtype, options, float_parameters)
        yield Case("mixed", function, (9, 200), f32, options, {"weight": bf16, "bias": f16})
        yield Case("mixed", function, (9, 200), bf16, {**options, "out_dtype": f32})
        yield Case("mixed", function, (9, 200), f32, {**options, "out_dtype": f16})
    stream = {**pre_norm, "sum_dtype": f32, "out_dtype": bf16}
    yield Case("mixed", "add_rms_norm", (9, 200), bf16, stream)
    yield Case("mixed", "add_rms_norm", (9, 200), bf16, stream, {"residual": f32})
    yield Case("mixed", "add_layer_norm", (9, 200), f16, {}, {"residual": f32})
    yield Case("mixed", "add_layer_norm", (9, 200), f32, {**pre_norm, "sum_dtype": bf16})

    for function, options in forms:
        for dtype in (bf16, f16):
            yield Case(
                "options", function, (9, 200), dtype, {**options, "round_before_weight": True}
            )
        yield Case("options", function, (9, 200), bf16, {**options, "weight_offset": 1.0})
        yield Case("options", function, (9, 200), f32, {**options, "eps": 0.25})
        for name in OPERANDS[function]:
            if name not in ("input", "residual"):
                yield Case("options", function, (9, 200), f32, options, without=(name,))
        bare = ("input_bias", "weight", "bias")
        yield Case("options", function, (9, 200), bf16, options, without=bare)
    yield Case("options", "add_layer_norm", (9, 200), f32, {**pre_norm, "alpha": 1.7})
    yield Case("options", "add_rms_norm", (9, 200), bf16, {"alpha": -0.5})

    for dtype in KERNEL_DTYPES:
        for shape in ((70, 24), (9, 833), (3, 40000)):
            yield Case("dropout", "add_layer_norm", shape, dtype, {"dropout_p": 0.1})
        yield Case("dropout", "add_rms_norm", (9, 200), dtype, {**pre_norm, "dropout_p": 0.5})
    yield Case("dropout", "add_layer_norm", (9, 200), f32, {"dropout_p": 1.0})

    for name in OPERANDS["add_layer_norm"]:
        others = tuple(other for other in OPERANDS["add_layer_norm"] if other != name)
        yield Case("gradients", "add_layer_norm", (9, 200), frozen=others)
        yield Case("gradients", "add_layer_norm", (2, 20000), frozen=others)
    for loss in ("y", "h"):
        yield Case("gradients", "add_layer_norm", (9, 200), f32, pre_norm, loss=loss)
    for function, options in forms:
        yield Case("inference", function, (9, 833), bf16, options, frozen=OPERANDS[function])
        yield Case("inference", function, (2, 40000), f32, options, frozen=OPERANDS[function])


def _variants() -> Iterator[Case]:
    channels = {"dim": 1}
    for dtype in KERNEL_DTYPES:
        for function in ("channel_layer_norm", "channel_rms_norm"):
            yield Case("channels", function, (2, 96, 7, 7), dtype, channels)
        yield Case("channels", "channel_layer_norm", (1, 37, 19, 17), dtype, channels)
        for first in (False, True):
            yield Case("gated", "gated_rms_norm", (3, 5, 833), dtype, {"gate_first": first})
            grouped = {"gate_first": first, "group_size": 40}
            yield Case("gated", "gated_rms_norm", (3, 5, 120), dtype, grouped, layout="sliced")
        for index, shape in enumerate(((3, 1, 200), (3, 9, 200), (9, 200))):
            for sigmoid in (False, True):
                function = ("adaptive_layer_norm", "adaptive_rms_norm")[index == 0 and sigmoid]
                options = {"sigmoid": sigmoid}
                yield Case("adaptive", function, (3, 9, 200), dtype, options, residual_shape=shape)

    for shape, dim in (((1, 1500, 5), 1), ((40, 6, 3), 0), ((3, 2, 9, 5), -2), ((0, 8, 4), 1)):
        yield Case("channels", "channel_layer_norm", shape, f32, {"dim": dim}, mean=3)
    for shape in ((2, 96, 8, 9), (2, 384, 6, 6), (2, 1100, 40)):  # positions in vectors
        yield Case("channels", "channel_layer_norm", shape, bf16, channels)
    yield Case("channels", "channel_rms_norm", (2, 8, 0), f32, channels)
    yield Case("channels", "channel_layer_norm", (2, 200, 35), f32, channels, mean=1e4)
    yield Case("channels", "channel_layer_norm", (2, 24, 35), f32, {**channels, "eps": 0.0})
    yield Case("channels", "channel_layer_norm", (2, 24, 35), bf16, channels, {"weight": f32})
    yield Case("channels", "channel_layer_norm", (2, 24, 35), f16, channels, without=("weight",))
    yield Case("channels", "channel_layer_norm", (2, 24, 35), f32, channels, frozen=("input",))
    yield Case("rows", "channel_layer_norm", (24, 8, 1500), f32, channels, constant_gradient=0.1)
    for layout in ("padded", "stepped", "transposed", "misaligned"):
        yield Case("channels", "channel_layer_norm", (3, 24, 5), bf16, channels, layout=layout)
        yield Case("gated", "gated_rms_norm", (3, 5, 96), f32, {"group_size": 16}, layout=layout)
        yield Case("adaptive", "adaptive_rms_norm", (3, 5, 96), f32, layout=layout)
    yield Case("gated", "gated_rms_norm", (2, 20000), f32, {"gate_first": True})
    yield Case("gated", "gated_rms_norm", (2, 20000), bf16, {"group_size": 10000})
    yield Case("gated", "gated_rms_norm", (9, 200), bf16, {}, {"gate": f32, "weight": f32})
    yield Case("gated", "gated_rms_norm", (9, 200), without=("weight",), frozen=("input",))
    yield Case("gated", "gated_rms_norm", (0, 96), f32, {"group_size": 32})
    for shape, of_scale in (
        ((2, 3, 5, 96), (2, 1, 5, 96)),
        ((2, 3, 5, 96), (2, 1, 1, 96)),
        ((2, 3, 5, 96), (96,)),
        ((17, 6, 24), (17, 1, 24)),
        ((2, 2, 20000), (2, 1, 20000)),
        ((2, 0, 96), (2, 1, 96)),
    ):
        yield Case("adaptive", "adaptive_layer_norm", shape, residual_shape=of_scale)
    yield Case("adaptive", "adaptive_layer_norm", (2, 5, 96), mean=1e4, residual_shape=(2, 1, 96))
    yield Case("adaptive", "adaptive_layer_norm", (5, 96), bf16, {}, {"shift": f32})

    saves = {"save_output": True}
    for dtype in KERNEL_DTYPES:
        yield Case("save_output", "layer_norm", (9, 200), dtype, saves)
        yield Case("save_output", "add_rms_norm", (9, 200), dtype, {**saves, "return_sum": True})
    yield Case("save_output", "add_layer_norm", (70, 16), f32, {**saves, "dropout_p": 0.1})
    yield Case("save_output", "rms_norm", (9, 200), bf16, {**saves, "weight_offset": 1.0})
    yield Case("save_output", "rms_norm", (2, 20000), f32, saves, without=("weight",))
    yield Case("save_output", "layer_norm", (6, 200), f32, saves, mean=1e4, layout="stepped")


def _layers() -> Iterator[Case]:
    for index, function in enumerate(FUNCTIONS):
        curve = {"function": function}
        for dtype in KERNEL_DTYPES:
            yield Case("glu", "glu", (3, 5, 833) if index % 2 else (9, 1024), dtype, curve)
        yield Case("glu", "glu", (9, 200), bf16, curve, {"up": f32})
    for layout in ("sliced", "padded", "stepped", "transposed", "misaligned"):
        yield Case("glu", "glu", (3, 5, 96), bf16, layout=layout)
    yield Case("glu", "glu", (9, 200), f32, {"out_dtype": f16})
    yield Case("glu", "glu", (0, 96))
    yield Case("glu", "glu", (7,))
    for name in OPERANDS["glu"]:
        yield Case("glu", "glu", (9, 200), frozen=(name,))
    for first in (False, True):
        options = {"function": "sigmoid", "gate_first": first}
        yield Case("gated", "gated_rms_norm", (9, 200), bf16 if first else f32, options)

    def turned(function: str, shape: Any, table: Any, *others: Any, **more: Any) -> Case:
        more["frozen"] = (*TABLES, *more.get("frozen", ()))
        more["residual_shape"] = table
        return Case("rotary", function, shape, *others, **more)

    heads, pairs = (2, 3, 7, 64), {"interleaved": True}
    for function in ("rotary", "rotary_rms_norm", "rotary_layer_norm"):
        for dtype in KERNEL_DTYPES:
            yield turned(function, heads, (2, 1, 7, 64), dtype, layout="heads")
            yield turned(function, (2, 7, 3, 81), (7, 1, 38), dtype, pairs)
        yield turned(function, (5, 7, 80), (7, 34), bf16, layout="sliced")
        yield turned(function, heads, (7, 64), bf16, pairs, dict.fromkeys(TABLES, f32))
        yield turned(function, heads, (1, 1, 7, 32), f32, {"out_dtype": bf16}, layout="padded")
        yield turned(function, (2, 0, 3, 16), (3, 16))
        yield turned(function, (24,), (2,))
    for layout in ("stepped", "transposed", "misaligned"):
        yield turned("rotary_layer_norm", heads, (7, 64), bf16, layout=layout)
    yield turned("rotary", (3, 4096), (4096,))
    yield turned("rotary_layer_norm", (3, 4096), (2048,))
    yield turned("rotary_layer_norm", heads, (7, 64), mean=1e4)
    yield turned("rotary_layer_norm", (5, 24), (24,), f32, {"eps": 0.0}, without=("weight",))
    yield turned("rotary_layer_norm", heads, (7, 64), frozen=("input", "bias"))
    yield turned("rotary_rms_norm", heads, (7, 64), frozen=("weight",))
    gemma = {"weight_offset": 1.0, "round_before_weight": True}
    yield turned("rotary_rms_norm", heads, (7, 64), bf16, gemma, {"weight": f32})
    yield Case(
        "rows", "rotary_layer_norm", (24000, 16),
        frozen=TABLES, residual_shape=(16,), constant_gradient=0.1,
    )  # fmt: skip


def _groups() -> Iterator[Case]:
    def grouped(shape: Any, groups: int, dtype: Any = f32, silu: bool = True, **more: Any) -> Case:
        options = {"num_groups": groups, "activation": "silu" if silu else None}
        return Case(
            "group_norm", "group_norm", shape, dtype, options | more.pop("options", {}), **more
        )

    for layout in ("dense", "channels_last"):
        for index, dtype in enumerate(KERNEL_DTYPES):
            yield grouped((2, 64, 8, 8), 4, dtype, layout=layout)
            yield grouped((3, 21, 7, 9), 3, dtype, silu=bool(index), layout=layout)
        yield grouped((1, 6, 40001), 2, bf16, layout=layout)  # many pieces to a channel
        yield grouped((1, 6, 44004), 2, layout=layout, mean=3)  # too large for one program
        yield grouped((1, 4, 130, 131), 1, layout=layout, mean=1e4, gradient_mean=1)
        yield grouped((1, 1030, 35), 2, silu=False, layout=layout, mean=3)
        yield grouped((2, 10, 3, 4, 5), 10, f16, layout=layout, mean=100)
        yield grouped((2, 6, 2, 3, 2, 5), 2, layout=layout, options={"eps": 0.0})
        yield grouped((2, 12, 50), 3, bf16, layout=layout, dtypes={"weight": f32, "bias": f32})
        yield grouped((2, 12, 50), 3, layout=layout, spread=1e15 / 4)
        yield grouped((2, 12, 50), 3, layout=layout, mean=0, spread=1e-5)
        yield grouped((2, 4, 20000), 2, layout=layout, constant_gradient=0.1)
        yield grouped((2, 12, 50), 3, bf16, layout=layout, frozen=OPERANDS["group_norm"])
    for shape in ((5, 40), (3, 40, 1, 1), (0, 8, 4), (2, 8, 0)):
        yield grouped(shape, 2)
    for layout in ("padded", "stepped", "transposed", "misaligned"):
        yield grouped((3, 24, 5, 3), 4, bf16, layout=layout)
    for name in OPERANDS["group_norm"]:
        others = tuple(other for other in OPERANDS["group_norm"] if other != name)
        yield grouped((2, 12, 50), 3, frozen=others)
        yield grouped((2, 12, 50), 3, without=() if name == "input" else (name,), frozen=(name,))


def _scaled() -> Iterator[Case]:
    def scaled(function: str, of_input_scale: Any, *others: Any, **more: Any) -> Case:
        group = "add_adaptive" if "adaptive" in function else "input_scale"
        shape = more.pop("shape", (3, 9, 200))
        more["input_scale_shape"] = of_input_scale
        return Case(group, function, shape, *others, **more)

    pre_norm, drops = {"return_sum": True}, {"dropout_p": 0.3, "alpha": 1.7}
    column, sample, each, shared = (200,), (3, 1, 200), (3, 9, 200), (9, 200)
    depth, many = (24, 1, 1), (24, 2, 200)  # enough samples that their sums cannot all cancel
    for index, shape in enumerate((column, sample, (3, 9, 1), each, shared, depth)):
        dtype, other = KERNEL_DTYPES[index % 3], KERNEL_DTYPES[(index + 1) % 3]
        sized = {"shape": many if shape == depth else each}
        unbiased = sized | {"without": ("input_bias",)}
        yield scaled("add_layer_norm", shape, dtype, drops, **sized)
        yield scaled("add_rms_norm", shape, other, pre_norm, **unbiased)
        yield scaled("add_layer_norm", shape, f32, frozen=("input_scale",), **unbiased)
    yield scaled("add_layer_norm", (), f32, pre_norm, gradient_mean=1)
    yield scaled("add_layer_norm", (1, 1, 200), bf16, pre_norm, {"input_scale": f32})
    yield scaled("add_layer_norm", sample, f32, {"save_output": True, **drops})
    yield scaled("add_rms_norm", shared, f32, {"save_output": True})
    yield scaled("add_rms_norm", column, bf16, {"weight_offset": 1.0, "round_before_weight": True})
    yield scaled("add_layer_norm", sample, f32, pre_norm, without=("weight", "bias"), mean=1e3)
    yield scaled("add_layer_norm", sample, residual_shape=(9, 200))
    yield scaled("add_rms_norm", (2, 1, 1, 200), residual_shape=(2, 3, 9, 200))
    yield scaled("add_layer_norm", (2, 1, 20000), shape=(2, 2, 20000))
    yield scaled("add_rms_norm", (3, 1), f32, pre_norm, shape=(3, 20000), gradient_mean=1)
    yield scaled("add_layer_norm", (2, 1, 24), shape=(2, 700, 24), constant_gradient=0.1)
    yield scaled("add_layer_norm", (2, 1, 96), shape=(2, 0, 96))
    yield scaled("add_layer_norm", (0, 1, 96), shape=(0, 2, 96))
    for shape in (sample, (3, 9, 1)):
        yield scaled("add_layer_norm", shape, frozen=OPERANDS["add_layer_norm"])
    for loss in ("y", "h"):
        yield scaled("add_layer_norm", sample, f32, pre_norm, loss=loss)

    layer, rms = "add_adaptive_layer_norm", "add_adaptive_rms_norm"
    dit: dict[str, Any] = {"scale_shape": sample, "without": ("input_bias",), "layout": "sliced"}
    for dtype in KERNEL_DTYPES:
        yield scaled(layer, sample, dtype, pre_norm, **dit)
        yield scaled(rms, None, dtype, {"sigmoid": True}, scale_shape=sample)
        yield scaled(layer, each, dtype, {"sigmoid": True, **pre_norm, **drops})
    yield scaled(layer, sample, bf16, pre_norm, {"residual": f32}, **dit)  # under autocast
    yield scaled(layer, sample, f32, {**pre_norm, "sum_dtype": bf16}, **dit)
    yield scaled(layer, sample, f32, pre_norm, loss="h", **dit)
    for of_input_scale, of_scale in (
        (column, sample), (shared, shared), (sample, each), (sample, shared),
        (None, each), (None, column), ((3, 9, 1), each),
    ):  # fmt: skip
        yield scaled(layer, of_input_scale, f32, drops, scale_shape=of_scale)
    yield scaled(layer, depth, f32, drops, shape=many, scale_shape=many[1:])
    yield scaled(
        rms, None, f32, {"shift": None}, scale_shape=sample, without=("input_bias", "shift")
    )
    yield scaled(rms, None, f32, pre_norm, without=("input_bias",))
    yield scaled(layer, (2, 1, 20000), shape=(2, 2, 20000), scale_shape=(2, 1, 20000))
    yield scaled(layer, (2, 1, 96), shape=(2, 0, 96), scale_shape=(2, 1, 96))
    for layout in ("padded", "stepped", "transposed", "misaligned", "heads"):
        yield scaled(layer, sample, bf16, pre_norm, scale_shape=sample, layout=layout)


def _quantized() -> Iterator[Case]:
    pre_norm, float_parameters = {"return_sum": True}, {"weight": f32, "bias": f32}
    for to in (torch.int8, torch.float8_e4m3fn):

        def quantized(*arguments: Any, to: torch.dtype = to, **more: Any) -> Case:
            return replace(Case("quantized", *arguments, **more), quantized=to)

        for dtype in KERNEL_DTYPES:
            yield quantized("rms_norm", (3, 13, 128), dtype)
            yield quantized("add_layer_norm", (9, 833), dtype, pre_norm)
        yield quantized("layer_norm", (70, 16), bf16, {}, float_parameters)
        yield quantized("layer_norm", (2, 40001), mean=1e4)
        yield quantized("layer_norm", (4, 3, 5, 7), dims=2, layout="transposed")
        yield quantized("rms_norm", (2, 0, 96))
        yield quantized("rms_norm", (9, 200), f32, {"eps": 1.0}, mean=0, spread=1e-30)
        yield quantized("rms_norm", (9, 200), bf16, {"weight_offset": 1.0}, layout="sliced")
        yield quantized("add_rms_norm", (9, 200), bf16, {"dropout_p": 0.2}, without=("weight",))
        yield quantized("add_rms_norm", (3, 9, 200), f16, pre_norm, input_scale_shape=(9, 200))
        yield quantized("gated_rms_norm", (9, 200), bf16, {"gate_first": to == torch.int8})
        yield quantized("adaptive_layer_norm", (3, 9, 200), residual_shape=(3, 1, 200))
        yield quantized("adaptive_rms_norm", (3, 9, 200), bf16, {"sigmoid": True})
        yield quantized(
            "add_adaptive_layer_norm", (3, 9, 200), bf16, pre_norm,
            scale_shape=(3, 1, 200), input_scale_shape=(3, 1, 200),
        )  # fmt: skip


def _internal() -> Iterator[Case]:
    shapes = ((3, 7, 50), (37, 1024), (9, 833))
    for index, function in enumerate(ACTIVATIONS):
        for step, dtype in enumerate(KERNEL_DTYPES):
            drops = function == "identity" or (index + step) % 2
            options = {"function": function, "dropout_p": 0.25 if drops else 0.0}
            yield Case("activation", "activation", shapes[(index + step) % 3], dtype, options)
    gelu = {"function": "gelu", "dropout_p": 0.1}
    yield Case("activation", "activation", (9, 200), bf16, gelu, {"bias": f32})
    yield Case("activation", "activation", (9, 200), f32, gelu, without=("bias",))
    yield Case("activation", "activation", (0, 96), f32, gelu)
    for name in OPERANDS["activation"]:
        yield Case("activation", "activation", (9, 200), f32, gelu, frozen=(name,))

    shapes = ((3, 7, 100), (9, 1536), (5, 1666))
    for index, function in enumerate(FUNCTIONS):
        for step, dtype in enumerate(KERNEL_DTYPES):
            options = {"function": function, "gate_first": (index + step) % 2 == 0}
            yield Case("packed_glu", "packed_glu", shapes[(index + step) % 3], dtype, options)
    for shape in ((0, 96), (64,), (1, 64)):
        yield Case("packed_glu", "packed_glu", shape)
    for layout in ("sliced", "padded", "stepped", "transposed", "misaligned"):
        yield Case("activation", "activation", (3, 5, 96), bf16, gelu, layout=layout)
        yield Case("packed_glu", "packed_glu", (3, 5, 96), bf16, layout=layout)

    gemma, llama, wide = {"weight_offset": 1.0}, {"round_before_weight": True}, {"out_dtype": f32}
    for given in (gemma, llama, wide, llama | {"gate_first": True}, gemma | {"group_size": 40}):
        yield Case("gated", "probed_gated_rms_norm", (9, 200), bf16, given)
    for given in (gemma, wide):
        yield Case("channels", "probed_channel_layer_norm", (2, 24, 35), bf16, given | {"dim": 1})


def _clamped() -> Iterator[Case]:
    """In the half types, some values are the limit itself."""

    def clamped(shape: Any, dtype: Any, interleaved: bool, closed: bool, **more: Any) -> Case:
        curve = {"rate": 1.702, "offset": 1.0} if closed else {"rate": 1.0, "offset": 0.0}
        options = {"interleaved": interleaved, "limit": 2.0, "closed": closed, **curve}
        return Case("clamped_glu", "clamped_glu", shape, dtype, options, spread=2, **more)

    shapes = ((3, 7, 100), (9, 1536), (5, 1674))
    for interleaved in (False, True):
        for step, dtype in enumerate(KERNEL_DTYPES):
            yield clamped(shapes[(step + interleaved) % 3], dtype, interleaved, step != 1)
        yield clamped((40, 22), bf16, interleaved, True)
        yield clamped((0, 96), f32, interleaved, True)
        yield clamped((64,), f32, interleaved, False)
    for index, layout in enumerate(("sliced", "padded", "stepped", "transposed", "misaligned")):
        yield clamped((3, 5, 96), bf16, index % 2 == 0, True, layout=layout)


def _sums() -> Iterator[Case]:
    def added(scale: Any, *others: Any, shape: Any = (3, 9, 200), **more: Any) -> Case:
        group = more.pop("group", "scaled_add")
        return replace(Case(group, "scaled_add", shape, *others, **more), scale_shape=scale)

    column, sample, shared = (200,), (3, 1, 200), (9, 200)
    for dtype in KERNEL_DTYPES:
        yield added((833,), dtype, shape=(9, 833))
        yield added((2, 1, 1152), dtype, shape=(2, 70, 1152), layout="sliced")
        yield added(shared, dtype, without=("bias",))
    yield added(sample, bf16, {}, {"residual": f32, "bias": f32})  # under autocast
    yield added((1, 1, 200), bf16, {}, {"scale": f32})
    yield added((2, 1, 1, 24), shape=(2, 3, 5, 24))
    for name in OPERANDS["scaled_add"]:
        others = tuple(other for other in OPERANDS["scaled_add"] if other != name)
        yield added(sample, frozen=others if name != "residual" else ("residual",))
    yield added(column, frozen=("scale",))
    yield added(sample, bf16, frozen=OPERANDS["scaled_add"])
    for shape, scale in (((96,), (96,)), ((2, 0, 96), (2, 1, 96)), ((0, 2, 96), (0, 1, 96))):
        yield added(scale, shape=shape)
    for index, layout in enumerate(("padded", "stepped", "transposed", "misaligned", "heads")):
        yield added((sample, column)[index % 2], bf16, layout=layout)
    yield added((24,), shape=(70001, 24), constant_gradient=0.1, group="rows")


def _losses() -> Iterator[Case]:
    def loss(shape: Any, dtype: Any = f32, options: Any = None, **more: Any) -> Case:
        return Case("cross_entropy", "cross_entropy", shape, dtype, options or {}, **more)

    each, smooth = {"reduction": "none"}, {"label_smoothing": 0.1}
    every = {**each, **smooth, "scale": 0.7, "softcap": 5.0}
    for dtype in KERNEL_DTYPES:
        yield loss((3, 13, 128), dtype, each, spread=3)
        yield loss((9, 833), dtype, every, spread=3)
        yield loss((3, 8200), dtype, {"reduction": "sum", **smooth})
    yield loss((2, 50257), bf16, spread=2)
    yield loss((2, 262144), f32, each, spread=3)
    yield loss((2, 300_001), f32, {**smooth, "softcap": 30.0}, spread=2)
    for classes in (2, 7, 33):
        yield loss((70, classes), f32, every)
    for shape in ((96,), (2, 3, 2, 96), (2, 3, 1, 2, 96), (2, 0, 96)):
        yield loss(shape, f32, each)
    for index, layout in enumerate(list(LAYOUTS)[1:-1]):
        yield loss((3, 5, 96), KERNEL_DTYPES[index % 3], every, layout=layout)
    yield loss((9, 4100), f32, {**each, **smooth, "scale": 0.3}, mean=1e4)
    yield loss((9, 4100), f32, each, spread=100)
    yield loss((40, 200), f32, {**each, "softcap": 2.0}, spread=8)  # far past the cap
    yield loss((9, 200), f32, {"softcap": 1e4})
    yield loss((9, 200), f32, {"label_smoothing": 1.0, "ignore_index": 7}, spread=3)
    yield loss((9, 200), bf16, every, frozen=("input",))

    def head(shape: Any, dtype: Any = f32, options: Any = None, **more: Any) -> Case:
        name = "linear_cross_entropy"
        return Case(more.pop("group", name), name, shape, dtype, options or {}, **more)

    for dtype in KERNEL_DTYPES:
        yield head((3, 13, 24), dtype, classes=200)
        yield head((40, 24), dtype, every, classes=201)
    for name in OPERANDS["linear_cross_entropy"]:
        others = tuple(other for other in OPERANDS["linear_cross_entropy"] if other != name)
        yield head((20, 24), f32, each, frozen=others)
    yield head((20, 24), f32, {"reduction": "sum"}, without=("bias",), ignored=0)
    yield head((20, 24), frozen=OPERANDS["linear_cross_entropy"])
    for shape in ((24,), (2, 0, 24)):
        yield head(shape, f32, each)
    for layout in ("padded", "transposed"):
        yield head((3, 5, 24), layout=layout)
    yield head((2200, 8), bf16, classes=1000, ignored=0, group="rows")  # in three pieces
    yield head((1600, 8), f16, each, classes=1000, group="rows")


CASES = (
    *_table(), *_variants(), *_layers(), *_groups(), *_scaled(), *_quantized(), *_internal(),
    *_clamped(), *_sums(), *_losses(),
)  # fmt: skip
