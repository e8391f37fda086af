"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses
import functools


def speed_up(interpreter):
    """`interpreter` is the module triton.runtime.interpreter."""
    # It repeats all integer arithmetic in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language anew at each call from one kernel function to another. A patch
    # lasts until the launch ends, so the first for each function is enough.
    patch_language = functools.cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_and_forget(executor, *arguments, **keywords):
        try:
            return launch(executor, *arguments, **keywords)
        finally:
            patch_language.cache_clear()

    interpreter._patch_lang = patch_language
    interpreter.GridExecutor.__call__ = launch_and_forget

    # It builds a table of all types for each value.
    of_any, of_scalar = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    scalar = interpreter.tl.dtype
    interpreter._get_np_dtype = lambda kind: (of_scalar if type(kind) is scalar else of_any)(kind)
