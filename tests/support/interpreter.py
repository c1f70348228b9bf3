"""Spares Triton's interpreter the work that changes no result, which takes most of its time."""

import dataclasses
import sys


def quicken():
    import triton  # here, because TRITON_INTERPRET must be settled first
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, then drops the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language anew for each nested call.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if sys._getframe(1).f_locals["self"].__class__ is interpreter.GridExecutor:
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang = patch_once

    # Other releases have not been read, and run as they are.
    if triton.__version__.startswith("3.6."):
        _remember_types(interpreter, triton.language.core)


def _remember_types(interpreter, core):
    """For each value, it builds the type and the shape anew. Neither is ever changed afterwards.

    The first of each is still built, and so checked, by Triton's own code.
    """
    numpy_type, numpy_types = interpreter._get_np_dtype, {}
    build_block, blocks = core.block_type.__init__, {}
    build_tensor, extents = core.tensor.__init__, {}

    def get_numpy_type(dtype):
        if (found := numpy_types.get(dtype.name)) is None:
            found = numpy_types[dtype.name] = numpy_type(dtype)
        return found

    def block(self, element_ty, shape):
        sizes = shape.values if type(shape) is core.tuple else shape
        key = (element_ty.name, type(shape), *[repr(size) for size in sizes])
        if (found := blocks.get(key)) is None:
            build_block(self, element_ty, shape)
            self.sizes = [*self.shape]
            blocks[key] = dict(vars(self))
        else:
            self.__dict__.update(found, element_ty=element_ty)

    def tensor(self, handle, type):
        if (found := extents.get(type.name)) is None:
            build_tensor(self, handle, type)
            extents[type.name] = self.shape, self.numel
        else:
            self.handle, self.type, self.dtype = handle, type, type.scalar
            self.shape, self.numel = found

    def broadcast(self, lhs, rhs):
        if getattr(lhs.type, "sizes", 0) == getattr(rhs.type, "sizes", 0):
            return lhs, rhs
        return broadcast_both(self, lhs, rhs)

    broadcast_both = interpreter.TritonSemantic.broadcast_impl_value
    interpreter.TritonSemantic.broadcast_impl_value = broadcast
    interpreter._get_np_dtype = get_numpy_type
    core.block_type.__init__, core.tensor.__init__ = block, tensor
