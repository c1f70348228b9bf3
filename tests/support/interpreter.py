"""Spares Triton's interpreter the work that changes no result, which takes most of its time."""

import dataclasses
import sys


def quicken():
    from triton.runtime import interpreter  # here, because TRITON_INTERPRET must be settled first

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
