"""All of the runtime's generated code: functions written out for an operation's own tensors.

On one row, looping over the operands in Python would add two fifths to the whole call. So, as
`dataclasses` does, each template here is filled in once and compiled. A template is one whole
function, and the function below it lists every global that it can see. `inspect.getsource` and
tracebacks show the result, and test_unrolling.py lints it for every operation.
"""

import functools
import linecache
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from normfuse.ops import checks, dropout
from normfuse.ops.declaration import Launcher, Operand, Operation

Function = Callable[..., Any]
Scope = dict[str, Any]


def define(source: str, scope: Scope) -> Function:
    """The one function in `source`, with `scope` for its globals."""
    defined: dict[str, Function] = {}
    exec(_compiled(source), scope, defined)
    (function,) = defined.values()
    # The interpreter tunes a code object to one set of globals, so each function has its own.
    function.__code__ = function.__code__.replace()
    return function


def listed(names: Iterable[str]) -> str:
    """With a comma after each, so that it is a tuple however many there are."""
    return " ".join(f"{name}," for name in names)


def each(template: str, names: Iterable[str], between: str) -> str:
    return between.join(template.format(name) for name in names)


@functools.cache
def _compiled(source: str) -> CodeType:
    name, source = f"<normfuse {hash(source):x}>", textwrap.dedent(source)
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # for tracebacks
    return compile(source, name, "exec")


# ---- Who is watching

# Whether a tracer, mode or transform must see each operation. Its globals are `calls.WATCHING`.
# Templates have it written in, because the call of a function would add 2% to a norm of one row.
OBSERVED = (
    "(_count_dispatch_modes() or _jit_tracing() or _transforms_active()"
    " or _forward_ad._current_level >= 0"
    " or (_count_function_modes() and _watching_function_modes()))"
)

_OBSERVED = """
    def observed():
        return {observed}
"""


def observed(watching: Scope) -> Function:
    return define(_OBSERVED.format(observed=OBSERVED), {**watching})


# ---- The route

# Validating takes longer than normalising a row. So a bound call is looked up by the options and
# dtypes, and is left to check shapes and devices itself.
_ROUTE = """
    def route(function, options, {operands} out=None, seed=None):
        key = None
        if not (is_dynamo_compiling() or {observed}) and {plain}:
            try:
                key = (
                    kind, options, {key}, {dtypes} forced.name if forcing else None,
                    {input}.is_cpu or (
                        device := {input}.device,
                        any_autocast() and is_autocast_enabled(device.type)
                    ),
                )
                call = cache.get(key)
            except MISFITS:  # a nested tensor, or an option that cannot be hashed
                call = key = None
            if call is not None:
                try:
                    return call.run({operands} out, seed)
                except MISFITS:
                    if has_failed(function, kind, options, ({operands}), out):
                        raise
        return miss(function, kind, options, ({operands}), out, seed, key)
"""

# What Python, torch or a bound call raises for an argument that does not fit.
MISFITS = (AttributeError, BufferError, LookupError, RuntimeError, TypeError, ValueError)


def route(
    kind: type[Operation],
    *,
    cache: Mapping[Any, Any],
    miss: Function,
    has_failed: Function,
    forced: object,
    forcing: Sequence[str],
    any_autocast: Function,
    watching: Scope,
) -> Function:
    """Takes a public function, its `kind.Options` as a tuple, the operands, `out` and a seed."""
    plain, dtypes = [], []
    for name, _, optional, _ in (*kind.OPERANDS, Operand("out", optional=True)):
        absent = f"{name} is None or " if optional else ""
        exact = f"type({name}) is Tensor or type({name}) is Parameter"
        plain.append(f"({absent}({exact}) and not {name}.is_neg())")
        dtypes.append(f"{absent}{name}.dtype")
    options = {name: f"options[{index}]" for index, name in enumerate(kind.Options._fields)}
    source = _ROUTE.format(
        input=kind.names()[0],
        observed=OBSERVED,
        operands=listed(kind.names()),
        plain=" and ".join(plain),
        key=f"({kind.KEY.format(**options)})",
        dtypes=listed(dtypes),
    )
    scope = {
        **watching,
        "MISFITS": MISFITS,
        "Parameter": torch.nn.Parameter,
        "Tensor": Tensor,
        "any_autocast": any_autocast,
        "cache": cache,
        "forced": forced,
        "forcing": forcing,
        "has_failed": has_failed,
        "is_autocast_enabled": torch.is_autocast_enabled,
        "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "kind": kind,
        "miss": miss,
        "torch": torch,  # for KEY
    }
    return define(source, scope)


# ---- A bound call. In these, `call` is the `BoundCall`.

# `by_steps` is `Call.run`, which has the same steps in plain Python.
_RUN = """
    def run({operands} out, seed):
        if out is not None or {refused}:
            return by_steps(call, {operands} out, seed)
        {arrangement}
        if not ({fit}):
            call.refuse()
        {draw}
        if is_grad_enabled() and ({trains}):
            {differentiable} = apply({chosen}, seed, {operands})
        elif {readable}:
            {allocations}
            infer({launched} get_num_threads())
        else:
            {outputs} = call.forward(False, seed, {operands})
        return {returned}
"""


def run(
    call: Any,
    *,
    by_steps: Function,
    apply: Function,
    infer: Launcher,
    small: object,
    most_small: int,
) -> Function:
    """`small`, if any, is the call that trains on inputs of up to `most_small` elements."""
    operation: Operation = call.operation
    operands, outputs = listed(operation.names()), operation.outputs
    trains = each("{}.requires_grad", filter(operation.dtype, operation.names()), " or ")
    chosen = f"small if {operation.names()[0]}.numel() <= {most_small} else call"
    if not small:
        chosen = f"call.for_training(({operands}), None)[0]" if call.inspects else "call"
    scope = {
        "apply": apply,
        "by_steps": by_steps,
        "call": call,
        "device": call.device,
        "draw_seed": dropout.draw_seed,
        "empty_like": torch.empty_like,
        "get_num_threads": torch.get_num_threads,
        "infer": infer,
        "is_grad_enabled": torch.is_grad_enabled,
        "operation": operation,
        "small": small,
    }
    source = _RUN.format(
        operands=operands,
        refused=f"(is_grad_enabled() and ({trains}))" if operation.quantizes else False,
        arrangement=f"{operands} = operation.arrange(({operands}))" if operation.arranges else "",
        fit=_fit(call, scope) if call.checks else True,
        draw="if seed is None: seed = draw_seed(device)" if operation.dropout_p > 0 else "",
        trains=trains,
        differentiable=listed([*outputs, *["_" for _ in operation.tracked]]),
        chosen=chosen,
        readable=_readable(operation, call.elements),
        allocations=_allocations(call, outputs, scope, "empty_like"),
        launched=listed(launched(operation, train=False)),
        outputs=listed(outputs),
        returned=", ".join(["operation.restore(y)" if operation.arranges else "y", *outputs[1:]]),
    )
    return define(source, scope)


# `new` allocates each result like its argument: contiguous, or for the strided layout in its order.
_FORWARD = """
    def forward(train, seed, {operands} out=None):
        new, y = empty_like, out
        if out is not None:
            new = new_like
        if not ({readable}):
            (({operands}), y), new = call.with_rows(({operands}), y), new_like
        if y is None:
            {y}
        {other_outputs}
        if not train:
            infer({inferred} get_num_threads())
            return {outputs}
        {extras}
        launch({launched} get_num_threads())
        return {results}
"""


def forward(call: Any, *, infer: Launcher, launch: Launcher) -> Function:
    """Gives the operation's results, from operands that are arranged and fit.

    `out`, if given, is one that the kernel can fill.
    """
    operation: Operation = call.operation
    scope = {
        "call": call,
        "empty_like": torch.empty_like,
        "get_num_threads": torch.get_num_threads,
        "infer": infer,
        "launch": launch,
        "new_like": _new_like(operation),
    }
    source = _FORWARD.format(
        operands=listed(operation.names()),
        readable=_readable(operation, call.elements),
        y=_allocations(call, ["y"], scope),
        other_outputs=_allocations(call, operation.outputs[1:], scope),
        inferred=listed(launched(operation, train=False)),
        outputs=listed(operation.outputs),
        extras=_allocations(call, operation.extras, scope),
        launched=listed(launched(operation, train=True)),
        results=listed(operation.results(train=True)),
    )
    return define(source, scope)


_FITS = """
    def fits({operands}):
        return {fit}
"""


def fits(call: Any) -> Function:
    """Whether arranged operands are dense, on the device, and of the right shapes."""
    scope: Scope = {}
    source = _FITS.format(operands=listed(call.operation.names()), fit=_fit(call, scope))
    return define(source, scope)


# `by_steps` is `Call.backward`, which a watcher can see and autograd can differentiate.
_BACKWARD = """
    def backward(incoming, saved, needs):
        {incoming} = incoming
        if is_dynamo_compiling() or is_grad_enabled() or {observed} or {unusual}:
            return by_steps(call, incoming, saved, needs)
        try:
            gradients = bound[{key}]
        except KeyError:
            gradients = None
        return (gradients or call.backward_for(needs, ({given})))({given} *saved)
"""


def backward(
    call: Any, *, by_steps: Function, bound: Mapping[Any, Any], in_memory: Function, watching: Scope
) -> Function:
    """`bound` has what `call.backward_for` has made so far."""
    given = ["d" + name for name in call.operation.outputs]
    tracked = ["d" + name for name in call.operation.tracked]
    unusual = [
        "not in_memory(dy)",
        *(f"({name} is not None and not in_memory({name}))" for name in given[1:]),
        *(f"{name} is not None" for name in tracked),
    ]
    source = _BACKWARD.format(
        incoming=listed([*given, *tracked]),
        observed=OBSERVED,
        unusual=" or ".join(unusual),
        key="needs" if len(given) == 1 else f"needs, {each('{} is None', given, ', ')}",
        given=listed(given),
    )
    scope = {
        **watching,
        "bound": bound,
        "by_steps": by_steps,
        "call": call,
        "in_memory": in_memory,
        "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "is_grad_enabled": torch.is_grad_enabled,
    }
    return define(source, scope)


_GRADIENTS = """
    def gradients({given}):
        new = empty_like
        if not ({readable}):  # a saved-tensor hook may change any strides
            ({given}), new = call.with_rows_for_backward(({given})), new_like
        {allocations}
        launch({launched} get_num_threads())
        return {sources}
"""


def gradients(
    call: Any, *, needs: Sequence[bool], present: Sequence[str], launch: Launcher
) -> Function:
    """Takes the outputs' gradients and what was saved, of which `present` are not None."""
    operation: Operation = call.operation
    computed, sources = operation.gradients(needs)
    scope = {
        "call": call,
        "empty_like": torch.empty_like,
        "get_num_threads": torch.get_num_threads,
        "launch": launch,
        "new_like": _new_like(operation),
    }
    source = _GRADIENTS.format(
        given=listed(call.backward_names),
        readable=_readable(operation, present),
        allocations=_allocations(call, computed, scope, like="dy"),
        launched=listed([*present, *computed]),
        sources=listed(map(str, sources)),
    )
    return define(source, scope)


def launched(operation: Operation, train: bool) -> list[str]:
    """The tensors that the forward kernel is given."""
    return [*filter(operation.dtype, (*operation.names(), "seed")), *operation.results(train)]


# ---- Expressions. One that is given the scope adds the constants that it names.


def _readable(operation: Operation, names: Iterable[str]) -> str:
    """Whether the kernel reads these tensors in place, and `empty_like` suits its results."""
    tests = []
    for name in names:
        per, contiguous = operation.describe(name)[0], f"{name}.is_contiguous()"
        dense_rows = f"(strides := {name}.stride())[-1] == 1 and 1 not in strides[:-1]"
        if operation.layout != "strided" or per not in ("element", "table"):
            tests.append(contiguous)
        elif per == "table":
            tests.append(f"({contiguous} or {dense_rows})")
        else:  # most often a transposed view of heads
            tests.append(f"({dense_rows} or {contiguous})")
    return " and ".join(tests)


def _fit(call: Any, scope: Scope) -> str:
    operation: Operation = call.operation
    scope |= {name: getattr(operation, name) for name in ("columns", "columns_of", "shape_of")}
    scope |= {"device": call.device, "spreads": _spreads, "strided": torch.strided}
    shapes = {"element": "shape", "column": "columns", "sample": "shape_of('sample', shape)"}
    input = operation.names()[0]
    tests = [f"(shape := {input}.shape)[-1] == {operation.width}"]
    if operation.folds:
        tests = [f"columns_of(shape := {input}.shape) == columns"]
    for name, per, _, broadcasts in operation.OPERANDS[1:]:
        if operation.dtype(name):
            tests += [] if broadcasts else [f"{name}.shape == {shapes[per]}"]
            tests += [f"spreads({name}.shape, shape)"] if per == "table" else []
            tests += [f"{name}.is_cpu" if call.backend == "cpu" else f"{name}.device == device"]
    if operation.dropout_p > 0:  # a sparse tensor raises later in any case
        present = filter(operation.dtype, operation.names())
        tests += [f"{name}.layout is strided" for name in present]
    return " and ".join(tests)


_spreads = functools.lru_cache(256)(checks.spreads)


def _allocations(
    call: Any, names: Iterable[str], scope: Scope, new: str = "new", like: str = "y"
) -> str:
    """Statements that allocate the named tensors. `like` has the input's shape."""
    input = call.operation.names()[0]
    return "; ".join(
        f"{name} = {_allocation(call, name, input if name == 'y' else like, new, scope)}"
        for name in names
    )


def _allocation(call: Any, name: str, like: str, new: str, scope: Scope) -> str:
    operation: Operation = call.operation
    per, dtype = operation.describe(name)
    if per == "element":
        if dtype == operation.dtype(like):
            return f"{new}({like})"
        scope[f"{name}_dtype"] = dtype
        return f"{new}({like}, dtype={name}_dtype)"
    if per == "column" and call.backend == "cpu":
        scope[f"like_{name}"] = torch.empty(operation.columns, dtype=dtype, device=call.device)
        return f"empty_like(like_{name})"
    # This is quicker than naming a dtype and a device. It owns no memory, which matters when a
    # call is first bound inside a CUDA graph's pool.
    scope[f"new_{name}"] = torch.empty(0, dtype=dtype, device=call.device).new_empty
    if per == "column":
        return f"new_{name}({listed(map(str, operation.columns))})"
    if per == "row" and operation.width:
        return f"new_{name}({like}.numel() // {operation.width} * {operation.planes})"
    scope["shape_of"] = operation.shape_of
    return f"new_{name}(shape_of({per!r}, {like}.shape))"


def _new_like(operation: Operation) -> Function:
    return torch.empty_like if operation.layout == "strided" else _contiguous_like


def _contiguous_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
