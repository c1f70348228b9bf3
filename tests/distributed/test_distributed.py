"""Norms across ranks against one process. Each `on_...` function runs on every rank."""

import copy
import dataclasses
import functools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from conftest import EVERY_ISA, INTERPRETED, ON_GPU, counting, forget_backends
from forms import step
from ranks import Ranks
from test_route import Unknown, assert_checkpoints_change_nothing, checkpointed, close
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import normfuse
from normfuse import distributed
from normfuse.backends.cpu import library as cpu
from normfuse.compat.colossalai import LayerNorm1D
from normfuse.distributed import sequence_parallel, width_sharded
from normfuse.tools.bench.sharded import collectives
from normfuse.tools.check.cases import CASES, OPERANDS, Case
from normfuse.tools.check.oracle import excesses


@pytest.fixture(scope="session")
def two():
    yield (started := Ranks(2))
    started.stop()


@pytest.fixture(scope="session")
def three():
    yield (started := Ranks(3))
    started.stop()


@pytest.fixture(params=["two", "three"])
def ranks(request):
    return request.getfixturevalue(request.param)


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def part(length):
    """This rank's uneven share. With three ranks, the middle one has nothing."""
    cuts = [0, *[length * 5 // 8] * (dist.get_world_size() - 1), length]
    return slice(*cuts[dist.get_rank() : dist.get_rank() + 2])


def summed(tensor):
    wide = tensor.to("cpu", torch.float64, copy=True).contiguous()
    dist.all_reduce(wide)
    return wide.to(tensor)


class Assembled(torch.autograd.Function):
    """The sum over ranks in one direction, and nothing in the other."""

    @staticmethod
    def forward(ctx, tensor, backwards):
        ctx.backwards = backwards
        return tensor.view_as(tensor) if backwards else summed(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient) if ctx.backwards else gradient, None


def on_whole_tensors(function, adapt):
    """Cuts the operands up, runs the distributed form, and puts its results together again."""
    dim = -1 if adapt is width_sharded else 0

    @functools.wraps(function)
    def run(**arguments):
        shape = arguments["input"].shape
        mine = part(shape[dim])
        for name, value in arguments.items():
            if torch.is_tensor(value) and (dim == -1 or value.ndim > 1):
                value = Assembled.apply(value, True)
                arguments[name] = value.narrow(dim, mine.start, mine.stop - mine.start)
        if "normalized_shape" in arguments:
            arguments["normalized_shape"] = arguments["input"].shape[-1:]
        results = adapt(function)(**arguments)
        whole = tuple(
            Assembled.apply(y.new_zeros(shape).slice_scatter(y, dim, mine.start, mine.stop), False)
            for y in (results if isinstance(results, tuple) else [results])
        )
        return whole if isinstance(results, tuple) else whole[0]

    return run


# ---- Results and gradients


def on_cases(target, adapt):
    backend, _, variant = target.partition("-")
    device = torch.device("cuda:0" if variant == "gpu" else "cpu")
    cases = [c for c in CASES if "dropout_p" not in c.options and 1 < c.shape[-1] < 5000]
    cases = [c for c in cases if len(c.shape) > 1 and 0 < c.shape[0] < 100]
    cases = [c for c in cases if c.dims == 1 and c.residual_shape is None]
    cases = [c for c in cases if c.function in list(OPERANDS)[:4]]
    cases = [c for c in cases if c.input_scale_shape is None and not c.quantized]
    cases = cases[:: 12 if backend == "triton" else 2] + [
        Case("", function, (5, width), mean=mean)
        for function, width, mean in [
            ("layer_norm", 833, 1e4),
            ("layer_norm", 70001, 1e4),
            ("rms_norm", 8, 0),
            ("add_layer_norm", 32, 3),
        ]
    ]
    isa = {"NORMFUSE_CPU_ISA": variant} if backend == "cpu" else {}
    with mock.patch.dict("os.environ", isa), normfuse.use_backend(backend):
        forget_backends()
        for case in cases:
            if variant == "interpreted":
                case = dataclasses.replace(case, shape=(min(case.shape[0], 3), *case.shape[1:]))
            function = on_whole_tensors(getattr(normfuse, case.function), adapt)
            shares = excesses(function, *case.build(device))
            assert max(shares.values()) <= 1, (case, shares)
    forget_backends()


@pytest.mark.parametrize("target", ["reference", *EVERY_ISA, INTERPRETED, ON_GPU])
def test_width_sharded_cases(three, target):
    if target.startswith("cpu") and target[4:] not in cpu.load().supported:
        pytest.skip(f"this processor lacks {target}")
    three(on_cases, target, width_sharded)


def test_cases_on_the_default_kernels(two, three):
    for ranks, adapt in (
        (two, width_sharded),
        (two, sequence_parallel),
        (three, sequence_parallel),
    ):
        ranks(on_cases, f"cpu-{cpu.load().isa}", adapt)


def on_special_rows(backend):
    whole = on_whole_tensors(normfuse.layer_norm, width_sharded)
    x, bias = torch.randn(4, 8), torch.randn(8)
    x[0, 5:] *= 100
    x[1], x[2, 0] = 1234.567, 1e30
    with normfuse.use_backend(backend):
        y = whole(input=x, normalized_shape=8, bias=bias)
    assert_close(y[::3], torch.layer_norm(x, (8,), None, bias)[::3])
    assert torch.equal(y[1], bias) and y[2].isnan().all()
    assert whole(input=x[:0].requires_grad_(), normalized_shape=8).shape == (0, 8)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_unequal_scales_a_constant_row_and_an_overflow(ranks, backend):
    ranks(on_special_rows, backend)


def on_counting():
    rows = 16
    for width, function, planes in ((8, "layer", 3), (4096, "layer", 3), (4096, "rms", 1)):
        x, weight = torch.randn(rows, width, requires_grad=True), nn.Parameter(torch.ones(width))
        norm = getattr(normfuse, f"{function}_norm")
        with collectives() as sizes:
            width_sharded(norm)(x, width, weight).sum().backward()
        assert sizes == [4 * (planes * rows + 1), 4 * min(planes, 2) * rows]
    module = distributed.LayerNorm(width, mode="sequence")
    with collectives() as sizes:
        y = module(x)
        assert not sizes
        y.sum().backward()
    assert sizes == [2 * 4 * width] and module.bias.grad.eq(rows * dist.get_world_size()).all()


def test_collectives_and_their_bytes(ranks):
    ranks(on_counting)


def on_second_derivatives():
    x, mine = torch.randn(3, 8, dtype=torch.float64, requires_grad=True), part(8)
    local = x.detach()[:, mine].requires_grad_()

    def second(norm, x):
        (first,) = torch.autograd.grad(norm(x, x.shape[-1]).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    norm = width_sharded(normfuse.layer_norm)
    assert_close(second(norm, local), second(normfuse.layer_norm, x)[:, mine])
    with pytest.raises(RuntimeError, match="no second derivative"):
        second(norm, local.float())


def test_second_derivatives(ranks):
    ranks(on_second_derivatives)


def on_dropout():
    def masks(norm, wrap=lambda t: t):
        x = torch.ones(64, 64, requires_grad=True)
        y, h = norm(wrap(x), wrap(torch.zeros(64, 64)), dropout_p=0.5, return_sum=True)
        y, h = (t.to_local() if isinstance(t, DTensor) else t for t in (y, h))
        (y * torch.randn(64, 64)).sum().backward()
        assert torch.equal(x.grad == 0, h == 0)
        return (summed(h.detach()) == 2).float().mean().item()  # where the two ranks differ

    for adapt in (sequence_parallel, width_sharded):
        assert masks(adapt(normfuse.add_layer_norm)) == pytest.approx(0.5, abs=0.05)
    torch.manual_seed(dist.get_rank())
    for placement, differing in ((Replicate(), 0), (Shard(0), 0.5), (Shard(1), 0.5)):
        wrap = functools.partial(DTensor.from_local, device_mesh=mesh_of(), placements=[placement])
        assert masks(normfuse.add_rms_norm, wrap) == pytest.approx(differing, abs=differing / 10)


def test_dropout_is_alike_on_copies_and_independent_on_shards(two):
    two(on_dropout)


def on_checkpointing(adapt):
    shape = (6, part(16).stop - part(16).start) if adapt is width_sharded else (6, 16)
    norm = adapt(normfuse.add_layer_norm)
    tensors = [torch.randn(each, requires_grad=True) for each in (shape, shape, shape[1], shape[1])]

    def call(*tensors):
        return norm(*tensors, dropout_p=0.3, return_sum=True)

    with counting() as calls:
        assert_checkpoints_change_nothing(call, tensors, calls)
        for modes in ({"forward": Unknown}, {"backward": Unknown}):
            close(checkpointed(call, tensors, "non-reentrant", **modes), step(call, tensors))


@pytest.mark.parametrize("adapt", [width_sharded, sequence_parallel])
def test_checkpointing_cold_and_warm_whoever_watches(two, adapt):
    two(on_checkpointing, adapt)


def on_same_bits():
    norm, mine = width_sharded(normfuse.layer_norm), part(90)
    x, dy = (torch.randn(700, 90)[:, mine] for _ in range(2))
    x[::3] += 50

    def results(rows, threads):
        torch.set_num_threads(threads)
        y = norm(own := x[rows].clone().requires_grad_(), x.shape[1])
        return y, torch.autograd.grad(y, own, dy[rows])[0]

    whole = results(slice(None), 3)
    for rows in (slice(3, 4), slice(4, 5), slice(255), slice(None)):
        assert_close(results(rows, 1), tuple(t[rows] for t in whole), rtol=0, atol=0)


def test_a_sharded_row_has_the_same_bits_in_any_batch(ranks):
    ranks(on_same_bits)


# ---- DTensor


def on_dtensors(shape, placements, of_residual, of_weight):
    mesh = mesh_of(*shape)
    whole = [torch.randn(size, requires_grad=True) for size in ((2, 5, 13),) * 2 + ((13,),) * 2]
    layouts = (placements, of_residual or placements, of_weight, of_weight)
    spread = [
        distribute_tensor(t.detach(), mesh, p).requires_grad_()
        for t, p in zip(whole, layouts, strict=True)
    ]
    calls = (
        lambda x, r, w, b: [normfuse.layer_norm(x, 13, w, b), normfuse.rms_norm(x, [13], w)],
        lambda x, r, w, b: normfuse.add_layer_norm(x, r, w, b, input_bias=b, return_sum=True),
        lambda x, r, w, b: [normfuse.layer_norm(x, (5, 13)), normfuse.add_rms_norm(x, w, b)],
    )
    for call in calls:
        with normfuse.use_backend("cpu"):
            got, expected = call(*spread), call(*whole)
        assert [y.placements for y in got] == [tuple(placements)] * 2
        assert_close(got := [y.full_tensor() for y in got], list(expected))
        for results in (got, expected):
            sum(y.sin().sum() for y in results).backward()
    assert_close([t.grad.full_tensor() for t in spread], [t.grad for t in whole], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "layouts",
    [
        ([Replicate()], None, [Replicate()]),
        ([Shard(0)], None, [Replicate()]),  # of three ranks, one has no rows
        ([Shard(1)], [Replicate()], [Shard(0)]),
        ([Shard(2)], None, [Shard(0)]),
        ([Shard(2)], [Shard(1)], [Replicate()]),
    ],
    ids=str,
)
def test_dtensors_keep_their_placement(ranks, layouts):
    ranks(on_dtensors, (), *layouts)


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)], ids=str)
def test_a_mesh_of_two_dimensions(two, shape):
    two(on_dtensors, shape, [Shard(0), Shard(2)], None, [Replicate(), Shard(0)])


def on_other_dtensor_calls():
    mesh, x, weight = mesh_of(), torch.randn(4, 6, 8), torch.randn(8)
    expected = normfuse.rms_norm(x, 8, weight)
    shared, pending = distribute_tensor(weight, mesh), DTensor.from_local(x / 2, mesh, [Partial()])
    y = normfuse.add_rms_norm(pending, distribute_tensor(0 * x, mesh, [Shard(1)]), shared)
    assert y.placements == (Shard(1),)
    assert_close(y.full_tensor(), expected)
    for dim in (1, 2):
        spread = distribute_tensor(x, mesh, [Shard(dim)])
        compiled = torch.compile(normfuse.rms_norm, backend="aot_eager", fullgraph=True)
        y = compiled(spread, 8, shared)
        assert y.placements == (Shard(dim),)
        assert_close(y.full_tensor(), expected)
        assert normfuse.rms_norm(spread, 8, shared, out=spread) is spread
        assert_close(spread.full_tensor(), expected)
    with pytest.raises(TypeError, match="expected weight to be a DTensor"):
        normfuse.rms_norm(spread, 8, weight)
    with pytest.raises(ValueError, match=r"weight has shape \(4,\), expected \(8,\)"):
        normfuse.rms_norm(spread, 8, distribute_tensor(weight[:4], mesh))


def test_pending_sums_compile_out_and_errors(two):
    two(on_other_dtensor_calls)


def on_pending_collectives():
    """torch's parallel styles return tensors, and gradients, whose collectives have yet to end."""
    stock = nn.ModuleDict(
        {"down": nn.Linear(8, 8), "norm": normfuse.RMSNorm(8), "up": nn.Linear(8, 8)}
    )
    x, kinds = torch.randn(2, 4, 8), []
    styles = {
        "down": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(use_local_output=True),
        "up": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }

    def gradient(model):
        h = model.down(leaf := x.clone().requires_grad_())
        kinds.append(type(h).__name__)
        y = model.norm(normfuse.add_rms_norm(h, h))
        return torch.autograd.grad(model.up(y).sin().sum(), leaf)

    expected = gradient(stock)
    with counting() as calls:
        assert_close(
            gradient(parallelize_module(copy.deepcopy(stock), mesh_of(), styles)), expected
        )
    assert kinds == ["Tensor", "AsyncCollectiveTensor"] and calls == {"forward": 2, "backward": 2}


def test_the_results_of_parallel_styles_reach_the_kernels(two):
    two(on_pending_collectives)


def test_the_example():
    example = Path(__file__).parents[2] / "examples/tensor_parallel.py"
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "2", example]
    assert "agree with one process" in subprocess.check_output(command, text=True, timeout=240)


# ---- Modules and their checkpoints


def on_modules():
    x = torch.randn(8, 16)
    for name in ("LayerNorm", "RMSNorm"):
        expected, kind = getattr(nn, name)(16)(x), getattr(distributed, name)
        mine = part(16)
        assert_close(kind(mine.stop - mine.start, mode="width")(x[:, mine]), expected[:, mine])
        module = copy.deepcopy(kind(16, mode="sequence", group=dist.group.WORLD))
        assert_close(module(x[part(8)]), expected[part(8)])
        assert "weight" in module.state_dict() and "mode='sequence'" in repr(module)


def test_modules(ranks):
    ranks(on_modules)


def on_checkpoints(members):
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        with pytest.raises(ValueError, match="group does not contain this rank"):
            LayerNorm1D(4, group=group)
        return
    first = dist.get_rank() == members[0]
    model = nn.Sequential(LayerNorm1D(4, group=group))
    assert list(model.state_dict()) == (["0.weight", "0.bias"] if first else [])
    good = {"0.weight": torch.randn(4), "0.bias": torch.randn(4)}

    for change, message in [
        ({"0.bias": None}, r'Missing key\(s\) in state_dict: "0.bias"'),
        ({"0.bias": torch.ones(5)}, r"size mismatch for 0.bias: .* \(5,\), expected \(4,\)"),
        ({"0.bias": lambda: "cannot be pickled"}, "0.bias is a function"),
        ({"0.bias": torch.ones(4, device="meta")}, "0.bias is a meta"),
        ({"0.gain": torch.ones(4)}, r'Unexpected key\(s\) in state_dict: "0.gain"'),
    ]:
        bad = {key: value for key, value in (good | change).items() if value is not None}
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(bad if first else {})
        assert model[0].weight.eq(1).all() and model[0].bias.eq(0).all()

    some = {"0.weight": good["0.weight"]} if first else {}
    assert model.load_state_dict(some, strict=False).missing_keys == ["0.bias"]
    assert torch.equal(model[0].weight, good["0.weight"])
    for assign in (False, True):
        model.to("meta" if assign else "cpu").load_state_dict(good if first else {}, assign=assign)
        assert_close(dict(model.named_parameters()), good)


@pytest.mark.parametrize("members", [[0, 1, 2], [1, 2], [2]], ids=str)
def test_the_first_rank_saves_and_loads_for_its_group(three, members):
    three(on_checkpoints, members)


def test_without_torch_distributed_there_is_one_rank(calls):
    x = torch.randn(3, 8, requires_grad=True)
    for mode in ("replicated", "sequence", "width"):
        module = distributed.LayerNorm(8, mode=mode)
        module.load_state_dict(module.state_dict())
        assert_close(module(x), torch.layer_norm(x, (8,)))
    assert calls["forward"] == 3


def test_bad_arguments():
    with pytest.raises(ValueError, match="RMSNorm: mode is 'rows', expected one of"):
        distributed.RMSNorm(8, mode="rows")
    with pytest.raises(TypeError, match="width_sharded: group is list, expected a ProcessGroup"):
        width_sharded(normfuse.rms_norm, [0, 1])
    with pytest.raises(TypeError, match=r"expected one of normfuse\.layer_norm"):
        sequence_parallel(torch.layer_norm)
    with pytest.raises(ValueError, match=r"weight has shape \(3,\), expected \(8,\)"):
        width_sharded(normfuse.rms_norm)(torch.ones(2, 8), 8, torch.ones(3))
