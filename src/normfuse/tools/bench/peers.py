"""The implementations that normfuse is timed against, each called as its users would."""

import functools
import importlib.util
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import functional
from normfuse.ops.quantization import LIMITS
from normfuse.tools.bench.grids import OPERATIONS, Cell

EPS = 1e-5
# Takes a cell's tensors in the order of its function's operands.
Function = Callable[..., Any]


class Peer(NamedTuple):
    make: Callable[[Cell], Function | None]  # None where it does not offer the operation
    devices: tuple[str, ...] = ("cpu", "cuda")
    modules: tuple[str, ...] = ()
    trains: bool = True
    own_threads: bool = False
    compiles: bool = False  # with torch.compile, which takes seconds a cell


def _quantize(y: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    wide = y.float()
    scales = wide.abs().amax(-1, keepdim=True) / LIMITS[dtype]
    q = wide / scales
    return (q if dtype.is_floating_point else q.round()).to(dtype), scales


def _forms(layer_norm: Function, rms_norm: Function, cell: Cell) -> dict[str, Function]:
    """Every operation, from the two plain norms and torch's own operators."""
    shape, span = (cell.width,), cell.span
    groups = cell.case().options.get("num_groups", 1)

    def gate_first(x: Tensor, gate: Tensor, w: Tensor) -> Any:
        h = x * F.silu(gate)
        if not span:
            return rms_norm(h, shape, w, EPS)
        return F.rms_norm(h.unflatten(-1, (-1, span)), (span,), None, EPS).flatten(-2) * w

    def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return rms_norm(h, shape, w, EPS), h

    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    def group_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, groups, w, b, EPS))

    def layer_scale(x: Tensor, r: Tensor, w: Tensor, b: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        h = r + g * x
        return layer_norm(h, shape, w, b, EPS), h

    def add_adaptive(
        x: Tensor, r: Tensor, s: Tensor, t: Tensor, g: Tensor
    ) -> tuple[Tensor, Tensor]:
        h = r + g * x
        return F.layer_norm(h, shape, eps=EPS) * (1 + s) + t, h

    return {
        "layer_scale": layer_scale,
        "add_adaptive": add_adaptive,
        "int8": lambda x, w: _quantize(rms_norm(x, shape, w, EPS), torch.int8),
        "float8": lambda x, w: _quantize(rms_norm(x, shape, w, EPS), torch.float8_e4m3fn),
        "group_norm": group_norm,
        "group_norm_last": group_norm,
        "glu": lambda gate, up: F.silu(gate) * up,
        "rotary": rotary,
        "rotary_norm": lambda x, cos, sin, w: rotary(rms_norm(x, shape, w, EPS), cos, sin),
        "layer_norm": lambda x, w, b: layer_norm(x, shape, w, b, EPS),
        "rms_norm": lambda x, w: rms_norm(x, shape, w, EPS),
        "add_layer_norm": lambda x, r, c, w, b: layer_norm(x + c + r, shape, w, b, EPS),
        "add_layer_norm_no_bias": lambda x, r, w, b: layer_norm(x + r, shape, w, b, EPS),
        "add_rms_norm": add_rms_norm,
        "dropout": lambda x, r, c, w, b: layer_norm(F.dropout(x + c, 0.1) + r, shape, w, b, EPS),
        # As timm does, it returns a channels-last view, and is spared the copy back.
        "channels": lambda x, w, b: layer_norm(x.mT, shape, w, b, EPS).mT,
        "gate_first": gate_first,
        "gate_after": lambda x, gate, w: rms_norm(x, shape, w, EPS) * F.silu(gate),
        "adaptive": lambda x, s, t: F.layer_norm(x, shape, eps=EPS) * (1 + s) + t,
        "adaptive_sigmoid": lambda x, s, t: F.layer_norm(x, shape, eps=EPS) * s.sigmoid() + t,
    }


def ours(cell: Cell) -> Function:
    case = cell.case()
    function, width = case.callee, cell.width
    if case.quantized:
        return lambda x, w: function(x, width, w, EPS)
    if case.input_scale_shape:
        return lambda x, r, w, b, g: function(x, r, w, b, EPS, input_scale=g, return_sum=True)
    if case.function == "group_norm":
        groups = case.options["num_groups"]
        return lambda x, w, b: function(x, groups, w, b, EPS, activation="silu")
    if OPERATIONS[cell.operation].shapes:
        eps = {"eps": EPS} if case.function.endswith("norm") else {}
        return functools.partial(function, **eps, **case.options)
    add_layer_norm, add_rms_norm = functional.add_layer_norm, functional.add_rms_norm
    forms = _forms(functional.layer_norm, functional.rms_norm, cell)
    forms |= {
        "add_layer_norm": lambda x, r, c, w, b: add_layer_norm(x, r, w, b, EPS, input_bias=c),
        "add_layer_norm_no_bias": lambda x, r, w, b: add_layer_norm(x, r, w, b, EPS),
        "add_rms_norm": lambda x, r, w: add_rms_norm(x, r, w, EPS, return_sum=True),
        "dropout": lambda x, r, c, w, b: add_layer_norm(x, r, w, b, input_bias=c, dropout_p=0.1),
    }
    return forms[cell.operation]


def _eager(cell: Cell) -> Function:
    return _forms(F.layer_norm, F.rms_norm, cell)[cell.operation]


def _compiled(cell: Cell) -> Function:
    return _compile(_eager(cell))


def _unfused(cell: Cell) -> Function | None:
    """normfuse's own norm, and then a compiled quantisation."""
    dtype = OPERATIONS[cell.operation].quantized
    if dtype is None:
        return None
    quantize = _compile(lambda y: _quantize(y, dtype))
    return lambda x, w: quantize(functional.rms_norm(x, cell.width, w, EPS))


def _compile(eager: Any) -> Function:
    # Dynamo counts recompilations by code object. With its own, no cell nears the limit past which
    # torch.compile turns into eager, and none pays for checking the guards of other cells.
    code = eager.__code__.replace()
    function = types.FunctionType(code, eager.__globals__, closure=eager.__closure__)
    return torch.compile(function, fullgraph=True, dynamic=False)


def _liger(cell: Cell) -> Function | None:
    """Its norms alone. Its gate and its rotary write over their inputs, which others share."""
    if cell.operation in ("glu", "rotary", "group_norm", "group_norm_last"):
        return None
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction as AddRMSNorm
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction as LayerNorm
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction as RMSNorm

    forms = _forms(
        lambda x, _, w, b, eps: LayerNorm.apply(x, w, b, eps),
        lambda x, _, w, eps: RMSNorm.apply(x, w, eps, 0.0, "llama", False),
        cell,
    )
    forms["add_rms_norm"] = lambda x, r, w: AddRMSNorm.apply(x, r, w, EPS, 0.0, "llama", False)
    return forms[cell.operation]


def _quack(cell: Cell) -> Function | None:
    from quack.rmsnorm import rmsnorm

    forms: dict[str, Function] = {
        "rms_norm": lambda x, w: rmsnorm(x, w, eps=EPS),
        "add_rms_norm": lambda x, r, w: rmsnorm(x, w, residual=r, eps=EPS, prenorm=True),
    }
    return forms.get(cell.operation)


def _onnx_standard(cell: Cell) -> Function | None:
    graphs = {
        "layer_norm": ("x w b", "y", "y = LayerNormalization(x, w, b)"),
        "rms_norm": ("x w", "y", "y = RMSNormalization(x, w)"),
        "add_layer_norm": (
            "x r c w b",
            "y",
            "t = Add(x, c) h = Add(t, r) y = LayerNormalization(h, w, b)",
        ),
        "add_layer_norm_no_bias": ("x r w b", "y", "h = Add(x, r) y = LayerNormalization(h, w, b)"),
        "add_rms_norm": ("x r w", "y h", "h = Add(x, r) y = RMSNormalization(h, w)"),
    }
    return _onnx(cell, graphs)


def _onnx_skip(cell: Cell) -> Function | None:
    skip, eps = "com.microsoft.Skip", f"<epsilon = {EPS:f}>"
    graphs = {
        "add_layer_norm": ("x r c w b", "y", f"y = {skip}LayerNormalization{eps}(x, r, w, b, c)"),
        "add_layer_norm_no_bias": (
            "x r w b",
            "y",
            f"y = {skip}LayerNormalization{eps}(x, r, w, b)",
        ),
        "add_rms_norm": (
            "x r w",
            "y h",
            f'y, "", "", h = {skip}SimplifiedLayerNormalization{eps}(x, r, w)',
        ),
    }
    return _onnx(cell, graphs)


def _onnx(cell: Cell, graphs: Mapping[str, tuple[str, str, str]]) -> Function | None:
    """A session for the cell's (inputs, outputs, nodes). It takes and returns NumPy arrays."""
    import onnx.parser
    import onnxruntime

    if cell.dtype != "float32" or cell.operation not in graphs:
        return None
    inputs, outputs, nodes = graphs[cell.operation]

    def declare(names: str) -> str:
        rows = {name: "" if name in "cwb" else f"{cell.rows}, " for name in names.split()}
        return ", ".join(f"float[{prefix}{cell.width}] {name}" for name, prefix in rows.items())

    model = onnx.parser.parse_model(
        '<ir_version: 11, opset_import: ["" : 23, "com.microsoft" : 1]> '
        f"norm ({declare(inputs)}) => ({declare(outputs)}) {{ {nodes} }}"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names, results = inputs.split(), outputs.split()
    return lambda *arrays: tuple(session.run(results, dict(zip(names, arrays, strict=True))))


_ONNX = ("onnx", "onnxruntime")
PEERS = {
    "eager": Peer(_eager),
    "compile": Peer(_compiled, compiles=True),
    "unfused": Peer(_unfused, compiles=True),
    "onnxruntime": Peer(_onnx_standard, ("cpu",), _ONNX, trains=False, own_threads=True),
    "onnxruntime-skip": Peer(_onnx_skip, ("cpu",), _ONNX, trains=False, own_threads=True),
    "liger": Peer(_liger, ("cuda",), ("liger_kernel",)),
    "quack": Peer(_quack, ("cuda",), ("quack",)),
}


def missing(peer: Peer) -> list[str]:
    return [module for module in peer.modules if importlib.util.find_spec(module) is None]
