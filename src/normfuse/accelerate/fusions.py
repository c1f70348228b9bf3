"""The fused forms of a few children in a row. The caller has checked each child's role."""

from typing import Any

from torch import Tensor, nn

from normfuse.accelerate import roles
from normfuse.accelerate.swap import served
from normfuse.functional import add_layer_norm, add_rms_norm
from normfuse.runtime import activation
from normfuse.runtime.activation import activate

# Below these numbers of elements, Python costs more than fusing saves. A block's input is measured
# against the first two, and an activation's against the others. The GPU's is an estimate.
_FEWEST_IN_TRAINING, _FEWEST_IN_EVAL = 1 << 12, 1 << 15
_FEWEST_DROPPED, _FEWEST_UNDROPPED, _FEWEST_ON_GPU = 1 << 14, 1 << 19, 1 << 22


def block_pays(block: nn.Module, x: Any) -> bool:
    """Whether x is an ordinary tensor, and large enough to fuse the block's children for."""
    fewest = _FEWEST_IN_TRAINING if block.training else _FEWEST_IN_EVAL
    return type(x) is Tensor and x.numel() >= fewest and served(x)


def activation_pays(x: Tensor, width: int, function: str, dropout_p: float) -> bool:
    """Whether to fuse an activation on rows like x's, which have `width` elements by then."""
    elements = x.numel() // max(1, x.shape[-1]) * width
    if function in ("identity", "relu") and not (dropout_p and x.is_cpu):
        return False
    if not x.is_cpu:  # a GPU's own GELU runs at memory speed, so only dropout leaves passes to save
        return dropout_p > 0 and elements >= _FEWEST_ON_GPU
    return elements >= (_FEWEST_DROPPED if dropout_p else _FEWEST_UNDROPPED)


def linear_activation(x: Tensor, linear: Any, function: str, dropout_p: float) -> Tensor:
    """dropout(f(linear(x))), or without a `linear`, dropout(f(x))."""
    if linear is None:
        return activate(x, None, function, dropout_p)
    return activate(activation.linear(x, linear.weight, None), linear.bias, function, dropout_p)


def add_norm(
    x: Tensor, bias: Tensor | None, dropout_p: float, residual: Tensor, norm: Any, **options: bool
) -> Any:
    """norm(residual + dropout(x + bias))."""
    fused: dict[str, Any] = {"input_bias": bias, "dropout_p": dropout_p, **options}
    fused["save_output"] = vars(norm).get("save_output", False)
    if roles.is_centered(norm):
        return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps, **fused)
    return add_rms_norm(x, residual, norm.weight, norm.eps, **fused)
