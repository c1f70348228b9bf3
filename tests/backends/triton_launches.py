"""Holds each bound launch against Triton's own route, on the stand-in driver. Prints JSON.

    PYTHONPATH=tests/support python tests/backends/triton_launches.py sm_90 compare_all

Triton's binder, specialisation, cache and loader are the real ones. Its compiler is not, unless
"compiled" is given: the table's thousands of variants would take hours.
"""

import dataclasses
import gc
import itertools
import json
import sys
import threading
import types
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from forms import FORMS, step
from triton.compiler import CompiledKernel

import normfuse
from normfuse import backends
from normfuse.accelerate.marks import fuse_at_any_size
from normfuse.accelerate.plan import devices, sites
from normfuse.backends.triton import launcher
from normfuse.runtime import bound
from normfuse.tools.bench.stand_in import DEVICES, StandInDriver
from normfuse.tools.check.cases import CASES, LAYOUTS, Case

CPU = torch.device("cpu")
launches, counts = [], Counter()
driver = StandInDriver(DEVICES[sys.argv[1]], launches.append).install()


class Uncompiled(CompiledKernel):
    """Its binary is all that Triton would have told the compiler."""

    def __init__(self, source, target, options, shared=0):
        self.src, self.name, self.hash, self.metadata_group = source, source.name, "", {}
        self.kernel = repr((self.name, source.signature, source.constants, source.attrs, options))
        self.metadata = types.SimpleNamespace(shared=shared, target=target, **options)
        self.packed_metadata = (options["num_warps"],)
        self.module = self.function = self._run = None
        counts["compiled"] += 1


def use_compiler(compiler):
    triton.compiler.compile = lambda source, target, options: compiler(source, target, options)
    for kernel in {each.kernel for each in launchers}:
        kernel.device_caches.clear()
    bound.cache.clear()
    backends._warned.clear()


def compared(self, *arguments):
    """Makes a launch by both routes, on a stream and from a current device of its own."""
    launchers.add(self)
    launches.clear()
    driver.stream, driver.current = driver.stream + 1, 1 - driver.current
    current, public = driver.current, counts["public"]
    call(self, *arguments)
    counts["direct"] += counts["public"] == public
    assert driver.current == current
    driver.current = 0
    self.kernel[arguments[0]](*launches[0].arguments, **self.options)
    driver.current = current
    ours, theirs = launches
    assert ours[:4] == theirs[:4] and ours.device == theirs.device == 0, (ours, theirs)
    assert ours.stream == driver.stream
    pairs = zip(ours.arguments, theirs.arguments, strict=True)
    assert all(a is b for a, b in pairs)
    counts["launches"] += 1


def public_route(self, *arguments, warmup, **options):
    counts["public"] += not warmup
    return run(self, *arguments, warmup=warmup, **options)


launchers, call, run = set(), launcher.Launcher.__call__, triton.JITFunction.run
launcher.Launcher.__call__, triton.JITFunction.run = compared, public_route


def run_case(case, change=lambda name, tensor: tensor):
    arguments, grads = case.build(CPU)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            arguments[name] = change(name, value.detach()).requires_grad_(value.requires_grad)
    outputs = case.callee(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    used = [(y, change("dy", g)) for y, g in zip(outputs, grads, strict=False) if g is not None]
    if used and outputs[0].requires_grad:
        torch.autograd.backward(*zip(*used, strict=True))


def compare(cases, more=True):
    """Each call as it is, with other rows, and then with one tensor after another out of line."""
    with normfuse.use_backend("triton"):
        for index, case in enumerate(cases):
            if case.group == "rows":
                case = dataclasses.replace(case, shape=(17, *case.shape[1:]))
            run_case(case)
            broadcasts = case.residual_shape or case.scale_shape or case.input_scale_shape
            if not broadcasts and case.options.get("dim") != 0 and len(case.shape) > 1:
                for rows in (1, 16):
                    run_case(dataclasses.replace(case, shape=(rows, *case.shape[1:])))
            names = [name for name, value in case.build(CPU)[0].items() if torch.is_tensor(value)]
            for turn, moved in enumerate([*names, "dy"], index):
                for layout in ("misaligned", ("sliced", "padded", "stepped")[turn % 3]):
                    change = LAYOUTS[layout]
                    run_case(case, lambda n, t: change(t) if n == moved and t.ndim else t)  # noqa: B023
            run_case(case)
        if more:
            memory = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # never touched
            for x in (torch.empty(64, dtype=torch.bfloat16), memory):
                for stride in (16, 17, 2**31 + 1)[: 3 if x is memory else 2]:
                    normfuse.rms_norm(x.as_strided((2, 16), (stride, 1)), 16)
    counts["kernels"] = len(set(driver.binaries))
    return counts


def compare_all():
    return compare(CASES)


def compare_some():
    return compare(CASES[list(DEVICES).index(sys.argv[1]) :: 7])


def compiled():
    return compare([Case("", "rms_norm", (5, 64), frozen=("input", "weight"))], more=False)


def other_routes():
    """How many of a step's three launches are direct."""
    found = {}

    def direct():
        counts.clear()
        with normfuse.use_backend("triton"):
            run_case(Case("", "layer_norm", (5, 64)))
        return counts["direct"]

    found["known"] = direct()
    triton.knobs.runtime.launch_enter_hook.add(print)
    found["profiled"] = direct()
    triton.knobs.runtime.launch_enter_hook.remove(print)
    bound.cache.clear()
    triton.__version__ = "3.99.0"
    found["newer"] = direct()
    return found


def failures():
    """With CPU tensors going to Triton by default, as a GPU's do."""
    found, expected = {}, {}
    for form, build in FORMS.items():
        torch.manual_seed(0)
        expected[form] = step(*build(CPU))
    backends.NATIVE["cpu"] = "triton"
    normfuse.runtime.selection._native_or_warn.cache_clear()

    def broken(*_):
        counts["attempts"] += 1
        raise RuntimeError("ptxas is broken")

    def unloadable(*_):
        counts["attempts"] += 1
        raise RuntimeError("device kernel image is invalid")

    def too_large(*given):
        counts["attempts"] += 1
        return Uncompiled(*given, shared=1 << 20)

    for name, compiler in (("compile", broken), ("fit", too_large), ("load", Uncompiled)):
        use_compiler(compiler)
        driver.load_binary = unloadable
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in ("cold", "warm"):
                counts.clear()
                for form, build in FORMS.items():
                    torch.manual_seed(0)
                    torch.testing.assert_close(
                        step(*build(CPU)), expected[form], rtol=1e-4, atol=1e-5
                    )
        found[name] = {
            "warnings": [str(each.message) for each in caught],
            "again": counts["attempts"],
        }
        try:
            with normfuse.use_backend("triton"):
                normfuse.rms_norm(torch.ones(8), 8)
        except RuntimeError as error:
            found[name]["forced"] = str(error)

    def exhausted(*_):
        counts["attempts"] += 1
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    use_compiler(Uncompiled)
    driver.load_binary, found["memory"] = exhausted, []
    for _ in ("cold", "warm"):
        counts.clear()
        try:
            normfuse.rms_norm(torch.ones(8), 8)
        except RuntimeError as error:
            found["memory"] += [str(error), counts["attempts"]]
    return found


def evicted():
    """Two threads compile one kernel at once, so Triton's cache keeps only the second's."""
    both, unloaded = threading.Barrier(2), []

    def compiler(*given):
        both.wait(60)
        return Uncompiled(*given)

    def first_call(eps):
        with normfuse.use_backend("triton"):
            normfuse.rms_norm(torch.ones(8), 8, eps=eps)

    launcher.Launcher.__call__ = call
    use_compiler(compiler)
    driver.load_binary = lambda *_: (handle := next(handles), handle, 0, 0, 1024)
    driver.unload_module, handles = unloaded.append, itertools.count(1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(first_call, (0.1, 0.2)))
    gc.collect()
    launches.clear()
    first_call(0.1), first_call(0.2)
    return {"launched": sorted(each.function for each in launches), "unloaded": unloaded}


def in_a_capture():
    """A load that fails only while a graph is being captured."""
    backends.NATIVE["cpu"], load, x = "triton", driver.load_binary, torch.ones(8)

    def refused(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    driver.capturing, driver.load_binary = True, refused
    with warnings.catch_warnings(record=True) as caught:
        during = normfuse.rms_norm(x, 8, eps=0.0).tolist()
    driver.capturing, driver.load_binary = False, load
    normfuse.rms_norm(x, 8, eps=0.0)
    found = {"during": during, "warning": str(caught[0].message), "after": counts["launches"]}
    return found | {"failure": backends.failure_on(CPU)}


def accelerated():
    """The launches of a model's call, and its report, on a GPU that works and on a broken one."""

    def broken(*_):
        raise RuntimeError("ptxas is broken")

    backends.NATIVE["cpu"], found = "triton", {}
    for name, compiler in (("working", Uncompiled), ("broken", broken)):
        use_compiler(compiler)
        devices._obstacles.clear()
        sites.forget_decisions()
        (entry,) = normfuse.report(model := normfuse.accelerate(torch.nn.LayerNorm(8)))
        fuse_at_any_size(model)
        counts.clear()
        node = type(model(torch.ones(2, 8)).grad_fn).__name__
        found[name] = [counts["launches"], node, entry.applied, entry.reason]
    return found


if __name__ == "__main__":
    if sys.argv[2] != "compiled":
        use_compiler(Uncompiled)
    print(json.dumps({"triton": triton.__version__, **globals()[sys.argv[2]]()}))
