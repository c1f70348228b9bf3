"""Saving a recipe for backward, in place of a tensor that one pass can make again.

    h = made(glu, None, gate, up)       # h has a recipe: the kernel and its operands
    y = consume(down_proj, h)           # down_proj saves the recipe where it would save h

The recipe stands in for views and casts of h too, and the consumer keeps torch's own backward.
Recipes exist only inside `scoped`, since code that we have not read may do anything to a tensor.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normfuse.runtime import schemas
from normfuse.runtime.kernels import Kernel
from normfuse.runtime.private import saving
from normfuse.runtime.private.saving import Hooks


class Recipe(NamedTuple):
    kernel: Kernel
    operands: list[Any]  # with `out` and the seed. One that has a recipe of its own is that recipe
    versions: list[tuple[Tensor, int]]  # of the operands, when the tensor was made
    storage: weakref.ref[torch.UntypedStorage]  # of the result, which is contiguous
    shape: torch.Size
    dtype: torch.dtype
    # By the casts: how many consumers are yet to need that tensor, and it, once it has been made.
    shared: dict[object, list[Any]]


_OUTSIDE = object()


class _Local(threading.local):
    def __init__(self) -> None:
        # By the id of a live storage, since ZeRO-3 and FSDP pass on aliases of a module's result.
        self.recipes: dict[int, Recipe] = {}
        self.hooks: object = _OUTSIDE  # recipes hold only while `top_hooks` gives these


local = _Local()
top_hooks = functools.partial(saving.top_hooks, False)  # which makes no Python call


def made(kernel: Kernel, seed: Tensor | None, *operands: Any) -> Tensor:
    """Run the kernel, and remember how. Its operands are to be ones that are saved in any case."""
    result: Tensor = kernel.run(*operands, None, seed)
    remember(result, kernel, seed, *operands)
    return result


def remember(result: Tensor, kernel: Kernel, seed: Tensor | None, *operands: Any) -> None:
    """Note that the kernel would give this result."""
    if result.grad_fn is None or not saving.hooks_are_allowed() or top_hooks() != local.hooks:
        return
    recipes, kept, versions = local.recipes, [*operands, None, seed], []
    for index, operand in enumerate(operands):
        if operand is None:
            continue
        if operand.ndim == 1 and index:  # a parameter, which FSDP may free before it is needed
            kept[index] = operand.detach().clone()
        elif not index and (inner := _recipe_of_all(operand)):
            kept[index] = inner
            versions += inner.versions
        else:
            versions.append((operand, operand._version))
    key = id(storage := result.untyped_storage())
    reference = weakref.ref(storage, functools.partial(recipes.pop, key))
    fields: Any = kernel, kept, versions, reference, result.shape, result.dtype, {}
    recipes[key] = tuple.__new__(Recipe, fields)


def _recipe_of_all(x: Tensor) -> Recipe | None:
    """If x is the whole of a result."""
    recipe = local.recipes.get(id(x.untyped_storage()))
    if recipe is None or x._version or x.shape != recipe.shape or x.dtype is not recipe.dtype:
        return None
    return recipe if x.is_contiguous() else None


# A template for guards, and what fills it: whether a module's call needs a scope of its own.
NEEDS_A_SCOPE = "{}() and {}() != {}.hooks", torch.is_grad_enabled, top_hooks, local


def scoped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that no recipe enters or leaves.

    That is the outermost accelerated call, and the first under other hooks, such as a checkpoint's.
    It is also one whose input or result might be changed where no version counter sees it.
    """
    savers, outer, recipes = [], local.hooks, local.recipes
    while (hooks := top_hooks()) and type(hooks[0]) is _Saver:
        savers.append(hooks)
        saving.pop_hooks()
    recipes.clear()
    local.hooks = hooks
    try:
        return function(*args, **kwargs)
    finally:
        recipes.clear()
        local.hooks = outer
        while savers:
            saving.push_hooks(*savers.pop())


def consume(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`function(x, ...)`, which saves the recipe for x if there is one."""
    outer, key = top_hooks(), id(x.untyped_storage())
    recipe = local.recipes.get(key)
    if recipe is None or x._version or x.dtype is not recipe.dtype or outer != local.hooks:
        return function(x, *args, **kwargs)
    local.hooks = saver, _ = _Saver(), _unpack
    saver.recipe, saver.x, saver.key, saver.outer = recipe, x, key, outer
    saving.push_hooks(saver, _unpack)
    try:
        return function(x, *args, **kwargs)
    finally:
        saving.pop_hooks()
        local.hooks = outer
        del saver.recipe, saver.x  # autograd may hold on to the hook


# What a hook gives autograd is a function that unpacks, and then its arguments.
Packed = tuple[Any, ...]


class _Saver:
    """The pack hook around one consumer. Only the innermost hook runs, so it calls the outer."""

    __slots__ = ("key", "outer", "recipe", "x")

    recipe: Recipe
    x: Tensor
    key: int
    outer: Hooks | None

    def __call__(self, tensor: Tensor) -> Packed:
        base, x = tensor if tensor._base is None else tensor._base, self.x
        casts: list[torch.dtype] | None = None
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            pass
        elif id(tensor.untyped_storage()) == self.key:
            casts = [] if tensor.dtype is x.dtype else None
        elif base.shape == x.shape and base.device == x.device and tensor.dtype is base.dtype:
            if x.is_contiguous() and base.is_contiguous() and not x.is_neg():
                casts = saving.casts_between(x, base)
        if casts is None or tensor.is_neg() or tensor._version or x._version:
            return self._kept(tensor)
        if self.key not in local.recipes:
            return self._kept(tensor)
        for operand, version in self.recipe.versions:
            if operand._version != version:
                return self._kept(tensor)
        source = casts and (x.shape, x.stride(), x.storage_offset())
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        shared = self.recipe.shared.setdefault((source or None, *casts), [0, None])
        shared[0] += 1
        return _viewed, self._packed(self.recipe), shared, source, casts, place

    def _packed(self, recipe: Recipe) -> Packed:
        """Afresh for each consumer, because a checkpoint lets a tensor be unpacked only once."""
        operands = [*recipe.operands]
        for index, each in enumerate(operands):
            if each is not None:
                operands[index] = self._packed(each) if type(each) is Recipe else self._kept(each)
        return _remade, recipe.kernel, operands

    def _kept(self, tensor: Tensor) -> Packed:
        if self.outer is not None:
            return self.outer[1], self.outer[0](tensor)
        # A result would hold its own node. ZeRO-3 gives a parameter new data before backward.
        return _checked, tensor if tensor.grad_fn is None else tensor.detach(), tensor._version


def _unpack(packed: Packed) -> Tensor:
    tensor: Tensor = packed[0](*packed[1:])
    return tensor


def _checked(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to the hook. Compiled autograd traces that, with no versions."""
    (_check_later if is_dynamo_compiling() else _check_version)(tensor, version)
    return tensor


def _check_version(tensor: Tensor, version: int) -> None:
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; "
            f"expected version {version} instead"
        )


_library = torch.library.Library(schemas.NAMESPACE, "FRAGMENT")
_library.define("check_version(Tensor tensor, int version) -> ()")
_library.impl("check_version", _check_version, "CompositeExplicitAutograd")
_library.impl("check_version", lambda *_: None, "Meta")
_check_later = getattr(torch.ops, schemas.NAMESPACE).check_version.default
torch.fx.node.has_side_effect(_check_later)


def _remade(kernel: Kernel, operands: list[Any]) -> Any:
    *tensors, seed = [each and each[0](*each[1:]).detach() for each in operands]
    return kernel.again(*tensors, seed if seed is None else seed.contiguous())


def _viewed(
    recipe: Packed, shared: list[Any], source: Any, casts: list[torch.dtype], place: Any
) -> Any:
    """The first consumer's backward makes it for the others, as for a query, a key and a value."""
    if (tensor := shared[1]) is None:
        tensor = _unpack(recipe)
        tensor = tensor.as_strided(*source) if casts else tensor
        for dtype in casts:
            tensor = tensor.to(dtype, copy=True)
    shared[:] = shared[0] - 1, tensor if shared[0] > 1 else None
    return tensor.as_strided(*place)
