"""Bad input raises before anything is written, and a missing back end degrades with one warning."""

import math
import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import normfuse
from normfuse import add_layer_norm, layer_norm, rms_norm, use_backend
from normfuse.backends.cpu import library as cpu
from normfuse.runtime import selection, strides
from normfuse.tools.bench.stand_in import DEVICES, StandInDriver

BAD = [
    ({"weight": torch.ones(8)}, ValueError, r"weight has shape \(8,\), expected \(4,\)"),
    ({"bias": torch.ones(1, 4)}, ValueError, r"bias has shape \(1, 4\), expected \(4,\)"),
    ({"input_bias": torch.ones(())}, ValueError, r"input_bias has shape \(\), expected \(4,\)"),
    ({"residual": torch.ones(2, 4)}, ValueError, r"residual has shape \(2, 4\), .* \(3, 4\)"),
    ({"residual": None}, TypeError, "residual is NoneType, expected a tensor"),
    ({"input": [1.0]}, TypeError, "input is list, expected a tensor"),
    ({"weight": np.ones(4)}, TypeError, "weight is ndarray, expected a tensor"),
    ({"input": torch.ones(3, 4).long()}, TypeError, "input has dtype torch.int64, expected one of"),
    ({"input": torch.ones(3, 4).to_sparse()}, TypeError, "input has layout torch.sparse_coo"),
    ({"weight": torch.ones(4).to_sparse()}, TypeError, "weight has layout torch.sparse_coo"),
    ({"weight": torch.ones(4, device="meta")}, ValueError, "weight is on meta, expected cpu"),
    ({"eps": -1e-5}, ValueError, r"eps is -1e-05, expected a finite number in \[0, inf\]"),
    ({"eps": math.nan}, ValueError, "eps is nan"),
    ({"eps": None}, TypeError, "eps is None, expected a number"),
    ({"alpha": "2"}, TypeError, "alpha is '2', expected a number"),
    ({"alpha": torch.ones((), requires_grad=True)}, TypeError, "alpha is tensor"),
    ({"weight_offset": math.inf}, ValueError, "weight_offset is inf"),
    ({"dropout_p": 1.5}, ValueError, r"dropout_p is 1.5, expected a finite number in \[0, 1\]"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8, expected one of"),
    ({"sum_dtype": "float32"}, TypeError, "sum_dtype is 'float32', expected one of"),
    ({"out": torch.ones(4, 3)}, ValueError, r"out has shape \(4, 3\), expected \(3, 4\)"),
    (
        {"out": torch.ones(3, 4).half()},
        TypeError,
        "out has dtype torch.float16, expected torch.float32",
    ),
    ({"out": torch.ones(4).expand(3, 4)}, ValueError, r"out has strides \(0, 1\)"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[bad[2] for bad in BAD])
@pytest.mark.parametrize("with_out", [False, True])
def test_bad_arguments(change, error, message, with_out):
    good = {name: torch.randn(3, 4) for name in ("input", "residual")}
    good |= {name: torch.randn(4) for name in ("input_bias", "weight", "bias")}
    add_layer_norm(**good)  # a remembered plan must not let the bad call through
    out, state = torch.zeros(3, 4), torch.get_rng_state()
    with pytest.raises(error, match=f"^add_layer_norm: {message}"):
        add_layer_norm(**good | ({"out": out} if with_out else {}) | change)
    assert not out.any()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_bad_normalized_shapes(norm):
    norm(torch.ones(3, 4), (4,))
    for x in (torch.ones(3, 5), torch.ones(4, 2), torch.ones(())):
        with pytest.raises(ValueError, match=r"input has shape .* normalized_shape \(4,\)"):
            norm(x, (4,))
    for shape in ((), None, "4", (4.5,)):
        with pytest.raises(TypeError, match=r"normalized_shape is .*, expected one or more"):
            norm(torch.ones(3, 4), shape)
    for weight in (torch.ones(4), torch.ones(1)):  # in normalized_shape's place
        with pytest.raises(TypeError, match="normalized_shape is a tensor of shape"):
            norm(torch.ones(3, len(weight)), weight)


def test_numbers_in_unusual_forms():
    x, eps = torch.randn(3, 4), torch.tensor(0.5)
    for shape in (4, [4], torch.Size([4]), np.int64(4), (np.int32(4),)):
        assert_close(layer_norm(x, shape, eps=np.float32(0.5)), F.layer_norm(x, (4,), eps=0.5))
    for value in (0.5, 2.0):
        assert_close(layer_norm(x, 4, eps=eps.fill_(value)), F.layer_norm(x, (4,), eps=value))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: normfuse.group_norm(x, n),
        lambda x, n: normfuse.gated_rms_norm(x, x, group_size=n),
        lambda x, n: normfuse.channel_layer_norm(x, dim=n),
        lambda x, n: normfuse.layer_norm(x[..., : int(n)], [n]),
    ],
)
def test_a_count_may_be_a_tensor(call, calls):
    x, count = torch.randn(3, 4, 6), torch.tensor(0)
    for value in (2, 1, 2):
        assert torch.equal(call(x, count.fill_(value)), call(x, value))
    assert calls.total() == 6
    with pytest.raises(TypeError, match="expected"):
        call(x, torch.tensor(2.0))


def test_out_that_partly_overlaps(target):
    memory = target.randn(4, 4)
    before = memory.clone()
    for name, arguments in (
        ("input", {"input": memory[1:], "out": memory[:3]}),
        ("input", {"input": memory, "out": memory.T}),
        ("residual", {"input": before, "residual": memory[0], "out": memory}),
        ("weight", {"input": before[0], "weight": memory[0], "out": memory[0]}),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}, expected separate memory"):
            add_layer_norm(**{"residual": before[0]} | arguments)
    assert torch.equal(memory, before)


views = st.tuples(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3), st.integers(0, 20)
)


@settings(max_examples=500)
@given(views, views)
def test_overlap_agrees_with_listing_the_elements(first, second):
    memory = torch.arange(200)
    a, b = (
        memory.as_strided([size for size, _ in dims], [step for _, step in dims], offset)
        for dims, offset in (first, second)
    )
    assert strides.overlap(a, b) == bool(torch.isin(a.contiguous(), b.contiguous()).any())
    assert strides.overlaps_itself(a) or a.unique().numel() == a.numel()


def test_a_remembered_plan_refuses_other_widths(kernels):
    x, w, wide = kernels.randn(4, 8), kernels.randn(8), kernels.randn(16)
    layer_norm(x, 8, w, w)
    for arguments, message in (
        ((x.view(2, 16), 8, w, w), r"input has shape \(2, 16\)"),
        ((x[0, 0], 8, w, w), r"input has shape \(\)"),
        ((x, 8, wide, w), r"weight has shape \(16,\)"),
        ((x, 8, w, w[None]), r"bias has shape \(1, 8\)"),
        ((x, 8, w.to("meta"), w), "weight is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            layer_norm(*arguments)


def test_a_parameter_whose_storage_was_freed(native):
    x, weight = native.randn(3, 8), native.randn(8)
    layer_norm(x, 8, weight)
    weight.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises(ValueError, match="weight to have storage"):
        layer_norm(x, 8, weight)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t[..., 1:],
        lambda t: t.half(),
        lambda t: t.double(),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: t.flatten()[0],
        lambda t: None,
    ],
)
def test_the_library_itself_refuses_what_would_overrun(spoil):
    module, options = cpu.load().module, ("isa", "baseline", "width", 8, "center", True)
    x, w, stats, seed = torch.ones(4, 8), torch.ones(8), torch.ones(3, 4), torch.ones(2).int()
    rows, columns = "input residual y h dy dh dinput dresidual", "input_bias weight bias"
    named = {name: x.clone() for name in f"{rows} gate dgate scale shift dscale".split()}
    named |= {prefix + name: w.clone() for name in columns.split() for prefix in ("", "d")}
    named |= {"stats": stats, "seed": seed}
    for bind, names in (
        (module.bind_norm_forward, "input,residual,input_bias,weight,bias,seed,y,h,stats"),
        (module.bind_norm_forward, "input,gate,y"),
        (module.bind_norm_forward, "input,scale,shift,y"),
        (module.bind_norm_backward, "dy,dh,input,stats,weight,seed,dinput,dresidual,dinput_bias"),
        (module.bind_norm_backward, "dy,input,stats,gate,dgate,dweight,dbias"),
        (module.bind_norm_backward, "dy,input,stats,scale,dscale"),
        (module.bind_activation_forward, "input,bias,seed,y"),
        (module.bind_activation_backward, "dy,input,bias,seed,dinput,dbias"),
    ):
        function, tensors = bind(names, *options), [named[name] for name in names.split(",")]
        function(*tensors)
        for index, tensor in enumerate(tensors):
            spoiled = spoil(tensor)
            if spoiled is not None and spoiled.shape == (8,) and spoiled.dtype != torch.float64:
                continue  # parameters may have any kernel type, and inputs among them any stride
            with pytest.raises(ValueError, match="normfuse: expected"):
                function(*tensors[:index], spoiled, *tensors[index + 1 :])
        with pytest.raises(ValueError, match="the tensors that it was bound to"):
            function(*tensors[1:])
        with pytest.raises(ValueError, match="expected unheard_of to have a use"):
            bind(f"{names},unheard_of", *options)


def test_the_library_refuses_the_same_for_groups_scales_and_bytes():
    module, x = cpu.load().module, torch.ones(2, 4, 8)
    named = {name: x.clone() for name in "input residual y h dy dinput".split()}
    grouped = {"layout": "channels_last", "groups": 2}
    scalars, each = {"input_scale_per": "scalar", "saved": "h"}, torch.ones(8)
    for bind, names, options, others in (
        (module.bind_group_norm_forward, "input,y", grouped, {"stats": torch.ones(12)}),
        (module.bind_group_norm_backward, "input,dy,dinput", grouped, {"stats": torch.ones(12)}),
        (module.bind_norm_forward, "input,residual,y", scalars, {"input_scale": each}),
        (module.bind_norm_backward, "dy,h,input", scalars, {"stats": each, "dinput_scale": -each}),
        (
            module.bind_norm_forward, "input", {"quantization": "torch.int8"},
            {"y": x.to(torch.int8), "scales": -each},
        ),
    ):  # fmt: skip
        given = {name: named[name] for name in names.split(",")} | others
        settings = {"isa": "baseline", "width": 8, **options}
        function = bind(",".join(given), *(word for pair in settings.items() for word in pair))
        function(*given.values())
        for name, tensor in given.items():
            short, stepped = tensor[1:], tensor.repeat_interleave(2, -1)[..., ::2]
            for spoiled in (short, stepped, tensor.double(), None):
                with pytest.raises(ValueError, match="normfuse: expected"):
                    function(*(given | {name: spoiled}).values())


def test_a_forced_backend_never_falls_back():
    with pytest.raises(ValueError, match="name is 'gpu', expected one of"), use_backend("gpu"):
        pass
    x = torch.ones(2, 4)
    layer_norm(x, 4)
    with use_backend("cpu"):
        for call, reason in (
            (lambda: layer_norm(x.double(), 4), "float32, bfloat16 and float16 only"),
            (lambda: layer_norm(x.to("meta"), 4), "tensors are on meta"),
            (lambda: torch.vmap(lambda row: layer_norm(row, 4))(x), "function transform"),
        ):
            with pytest.raises(RuntimeError, match=f"the cpu back end cannot serve .*{reason}"):
                call()
    assert layer_norm(x.double(), 4).dtype == torch.float64


def test_a_forced_backend_is_this_threads_alone(calls):
    with use_backend("reference"):
        layer_norm(torch.ones(4), 4)
        other = threading.Thread(target=layer_norm, args=(torch.ones(4), 4))
        other.start()
        other.join()
    assert calls["forward"] == 1


@pytest.mark.parametrize("fault", ["library", "isa"])
def test_without_the_library_one_warning_and_the_reference(
    fault, fresh_backends, monkeypatch, calls
):
    if fault == "library":
        monkeypatch.setattr(cpu, "_LIBRARY", "absent.so")
    else:
        monkeypatch.setenv("NORMFUSE_CPU_ISA", "absent")
    x = torch.randn(3, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(layer_norm(x, 8), F.layer_norm(x, (8,)))
        assert_close(rms_norm(x, 8), F.rms_norm(x, (8,)))
    assert ["absent" in str(warning.message) for warning in caught] == [True]
    assert not calls


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("missing", "cannot be imported"), ("old", "3.5.1"), ("gpu", "sm_70"), ("driver", "no cc")],
)
def test_an_unserved_gpu_gets_one_warning_and_the_reference(
    fault, reason, fresh_backends, monkeypatch
):
    import triton

    class Driver(StandInDriver):
        def get_active_torch_device(self):
            return torch.device("cuda")

        def get_current_target(self):
            if fault == "driver":
                raise RuntimeError("no cc")
            return super().get_current_target()

    driver = Driver(DEVICES["sm_80"]._replace(architecture=70))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton.runtime, "driver", type("Drivers", (), {"active": driver}))
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "triton", None)
    if fault == "old":
        monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.warns(UserWarning, match=reason) as caught:
        assert {selection.choose(torch.device("cuda:0"), None) for _ in range(2)} == {"reference"}
    assert len(caught) == 1


def test_importing_loads_nothing_heavy():
    heavy = "{'triton', 'tvm_ffi', 'transformers', 'typer', 'rich', 'matplotlib', 'torch._dynamo'}"
    code = f"import sys, normfuse; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's memory map")
def test_the_library_shares_torchs_openmp_runtime():
    code = "import torch, normfuse; normfuse.rms_norm(torch.ones(1), 1); "
    code += "print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert any("libnormfuse" in word for word in maps)
    assert len({word for word in maps if "libgomp" in word or "libomp" in word}) == 1
