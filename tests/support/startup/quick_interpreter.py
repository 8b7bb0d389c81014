"""Spares Triton's interpreter the work that it repeats or throws away. Every result stays the same, to the bit.

Every Python of the tests imports this, so the large modules are taken from the interpreter's own imports.
"""

from functools import cache

TRITON_VERSION = "3.7.1"  # These changes rely on private names, so any other version is left as it is.


def speed_up(interpreter):
    if interpreter.triton.__version__ != TRITON_VERSION:
        return
    # Each integer operation is repeated in 64 bits, for an assertion that only the debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = interpreter.dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once_a_launch(interpreter)
    _remember_builtins(interpreter)
    _convert_narrow_floats_by_table(interpreter)
    _remember_numpy_types(interpreter)


def _patch_the_language_once_a_launch(interpreter):
    """Triton searches its whole language for builtins at each call of one jitted function from another."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    modules = {id(interpreter.tl), id(interpreter.tl.core)}

    @cache
    def modules_seen_by(function):
        return frozenset(map(id, function.__globals__.values())) & modules

    def patch_once(function):
        if (seen := modules_seen_by(function)) in patched:
            return None  # Only the launch uses the result, and its call comes first.
        patched.add(seen)
        return patch(function)

    def launch_anew(*arguments, **options):
        patched.clear()
        try:
            return launch(*arguments, **options)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def _remember_builtins(interpreter):
    is_builtin = interpreter.tl.core.is_builtin

    @cache
    def names_in(owner):
        return [name for name, member in interpreter.inspect.getmembers(owner) if is_builtin(member)]

    def patch_builtins(owner, builder, scope):
        for name in names_in(owner):
            if is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins


def _convert_narrow_floats_by_table(interpreter):
    convert = interpreter._convert_float

    @cache
    def table(source, *how):
        bits = source.primitive_bitwidth
        return convert(interpreter.np.arange(2**bits, dtype=f"uint{bits}"), source, *how)

    def look_up(values, source, *how):
        if source.primitive_bitwidth > 16:
            return convert(values, source, *how)
        return table(source, *how).take(values.view(f"uint{source.primitive_bitwidth}"))

    interpreter._convert_float = look_up


def _remember_numpy_types(interpreter):
    find, found = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in found:
            found[name] = find(dtype)
        return found[name]

    interpreter._get_np_dtype = remembered
