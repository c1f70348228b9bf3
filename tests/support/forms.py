"""One small call of each operation and way of saving, for the tests of the route."""

import torch

from normfuse.tools.check.cases import TABLES, Case

SHAPE = (3, 5, 24)
DROPS = {"dropout_p": 0.3}
CLAMPS = {"interleaved": True, "rate": 1.702, "limit": 1.5, "offset": 1.0, "closed": True}


def of_case(case):
    """From a device to a function of tensors that gives a tuple, and those tensors."""

    def build(device):
        arguments, _ = case.build(torch.device(device))
        names = [name for name, value in arguments.items() if getattr(value, "requires_grad", 0)]
        options = {name: value for name, value in arguments.items() if name not in names}
        function = case.callee

        def call(*tensors):
            results = function(**options, **dict(zip(names, tensors, strict=True)))
            return results if isinstance(results, tuple) else (results,)

        return call, [arguments[name] for name in names]

    return build


CASES = {
    "plain": Case("", "layer_norm", SHAPE),
    "two dimensions": Case("", "rms_norm", SHAPE, dims=2),
    "save_output": Case("", "layer_norm", SHAPE, options={"save_output": True}),
    "add": Case("", "add_layer_norm", SHAPE, options=DROPS),
    "add with its sum": Case("", "add_rms_norm", SHAPE, options={**DROPS, "return_sum": True}),
    "broadcast": Case("", "add_layer_norm", SHAPE, options=DROPS, residual_shape=(5, 24)),
    "add, save_output": Case("", "add_layer_norm", SHAPE, options={**DROPS, "save_output": True}),
    "layer scale": Case("", "add_rms_norm", SHAPE, options=DROPS, input_scale_shape=(24,)),
    "row scale": Case("", "add_layer_norm", SHAPE, input_scale_shape=(3, 5, 1)),
    "add, adaptive": Case(
        "", "add_adaptive_layer_norm", SHAPE, options={**DROPS, "return_sum": True},
        scale_shape=(3, 1, 24), input_scale_shape=(3, 1, 24), layout="sliced",
    ),
    "add, shared": Case("", "add_adaptive_rms_norm", SHAPE, options=DROPS, scale_shape=(5, 24)),
    "channels": Case("", "channel_layer_norm", SHAPE, options={"dim": 1}),
    "channels last": Case("", "channel_rms_norm", SHAPE, options={"dim": 0}, layout="transposed"),
    "group norm": Case("", "group_norm", (3, 8, 15), options={"activation": "silu"}),
    "group norm, last": Case("", "group_norm", (3, 8, 5, 3), layout="channels_last"),
    "gated": Case("", "gated_rms_norm", SHAPE),
    "groups": Case("", "gated_rms_norm", SHAPE, options={"gate_first": True, "group_size": 8}),
    "adaptive": Case("", "adaptive_rms_norm", SHAPE, options={"sigmoid": True}),
    "samples": Case("", "adaptive_layer_norm", SHAPE, residual_shape=(3, 1, 24)),
    "shared": Case(
        "", "adaptive_layer_norm", SHAPE, options={"sigmoid": True}, residual_shape=(5, 24)
    ),
    "glu": Case("", "glu", SHAPE, layout="sliced"),
    "packed glu": Case("", "packed_glu", SHAPE),
    "clamped glu": Case("", "clamped_glu", SHAPE, options=CLAMPS),
    "scaled add": Case("", "scaled_add", SHAPE, scale_shape=(3, 1, 24), layout="sliced"),
    "activation": Case("", "activation", SHAPE, options={**DROPS, "function": "gelu"}),
    "rotary": Case("", "rotary", SHAPE, residual_shape=(5, 16), layout="heads", frozen=TABLES),
    "rotary norm": Case("", "rotary_layer_norm", SHAPE, residual_shape=(5, 24), frozen=TABLES),
    "loss": Case("", "cross_entropy", SHAPE, options={"reduction": "none", "softcap": 3.0}),
}  # fmt: skip
FORMS = {name: of_case(case) for name, case in CASES.items()}


def loss_of(outputs):
    return sum((output * output.detach().cos()).sum() for output in outputs)


def step(call, tensors):
    """The outputs and every gradient, from one seed."""
    torch.manual_seed(1)
    outputs = call(*tensors)
    return [*outputs, *torch.autograd.grad(loss_of(outputs), tensors)]
