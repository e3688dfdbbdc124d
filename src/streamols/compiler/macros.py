"""Macros: plain Python functions that write machine instructions when a kernel calls them.

Numba will not vectorise compensated arithmetic, and takes long to compile many small functions. A macro
runs at compile time instead, on stand-ins for its arguments whose operators emit LLVM instructions. It is
always inlined, no fast-math flag can reach it, and its Python loops and branches cost nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

INT, DOUBLE, BOOL = ir.IntType(64), ir.DoubleType(), ir.IntType(1)
_NUMBA_SCALARS = {INT: types.int64, DOUBLE: types.float64, BOOL: types.boolean}


@dataclass
class Value:
    """One machine value, scalar or vector, and the place where its instructions go."""

    builder: ir.IRBuilder
    ir: ir.Value


class Composite:
    """Several values that travel together. `form` is what the compiler knows of them."""

    def split(self) -> tuple[Hashable, Sequence[Value]]:
        raise NotImplementedError

    @classmethod
    def join(cls, form: Any, parts: Sequence[Any]) -> Self:
        raise NotImplementedError


class Traced(types.Type):
    """Numba's type for a vector or a composite."""

    def __init__(self, machine_type: ir.Type, composite: type[Composite] | None = None, form: Any = None):
        self.machine_type, self.composite, self.form = machine_type, composite, form
        super().__init__(f"{composite.__name__ if composite else ''}[{form}]{machine_type}")


@register_model(Traced)
class _TracedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, traced: Traced) -> None:
        super().__init__(manager, traced, traced.machine_type)


@dataclass
class Array:
    """A numpy array or a buffer, as a macro sees it."""

    address: Any
    shape: list[Any]


STAND_INS: dict[ir.Type, type[Value]] = {}  # by element type; filled by the module that defines them


def stand_in(builder: ir.IRBuilder, value: ir.Value) -> Any:
    return STAND_INS[getattr(value.type, "element", value.type)](builder, value)


def _enter(context: Any, builder: ir.IRBuilder, numba_type: Any, value: ir.Value) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        items = zip(cast(Any, numba_type), cgutils.unpack_tuple(builder, value), strict=True)
        return tuple(_enter(context, builder, *item) for item in items)
    if isinstance(numba_type, types.Buffer):
        array = context.make_array(numba_type)(context, builder, value)
        shape = [stand_in(builder, extent) for extent in cgutils.unpack_tuple(builder, array.shape)]
        return Array(stand_in(builder, builder.ptrtoint(array.data, INT)), shape)
    if isinstance(numba_type, Traced) and numba_type.composite:
        parts = [stand_in(builder, builder.extract_value(value, i)) for i in range(len(value.type.elements))]
        return numba_type.composite.join(numba_type.form, parts)
    return stand_in(builder, value)


def _leave(context: Any, builder: ir.IRBuilder, result: Any) -> tuple[Any, ir.Value]:
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, tuple):
        item_types, items = zip(*(_leave(context, builder, item) for item in result), strict=True)
        return types.Tuple(item_types), context.make_tuple(builder, types.Tuple(item_types), items)
    if isinstance(result, Composite):
        form, parts = result.split()
        packed = cgutils.pack_struct(builder, [part.ir for part in parts])
        return Traced(packed.type, type(result), form), packed
    return _NUMBA_SCALARS.get(result.ir.type) or Traced(result.ir.type), result.ir


def _register(key: Any, function: Callable[..., Any], patterns: Sequence[tuple[Any, ...]]) -> None:
    def emit(context: Any, builder: ir.IRBuilder, argument_types: Any, values: Any) -> tuple[Any, ir.Value]:
        # The vectors are explicit, and unrolling their loops 32 times only costs compile time and cache.
        builder.function.attributes.add("optsize")
        arguments = (_enter(context, builder, *pair) for pair in zip(argument_types, values, strict=True))
        return _leave(context, builder, function(*arguments))

    @cache
    def signature(argument_types: tuple[Any, ...]) -> Any:
        """Find the result's type by a trial run in a module that is thrown away."""
        context = cpu_target.target_context
        machine_types = [context.get_value_type(argument) for argument in argument_types]
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), machine_types), "trial")
        builder = ir.IRBuilder(trial.append_basic_block())
        return emit(context, builder, argument_types, trial.args)[0](*argument_types)

    def resolve(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        ours = key is function or any(isinstance(argument, Traced) for argument in arguments)
        return signature(tuple(map(types.unliteral, arguments))) if ours else None

    template = type(key.__name__, (AbstractTemplate,), {"key": staticmethod(key), "generic": resolve})
    infer_global(key, types.Function(template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lambda c, builder, s, values: emit(c, builder, s.args, values)[1])


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`. Other macros call it as the plain Python that it is."""
    _register(function, function, [(types.VarArg(types.Any),)])
    return function


def overload_operator(operation: Callable[..., Any], arity: int) -> None:
    """Let kernels apply a Python operator to vectors and composites."""
    patterns: list[tuple[Any, ...]] = [(Traced, *[types.Any] * (arity - 1))]
    if arity == 2:
        patterns.append((types.Number, Traced))
        patterns.append((types.Boolean, Traced))
    _register(operation, lambda *operands: operation(*operands), patterns)
