"""A SIMD vector type for Numba, which gives a kernel explicit control of register use.

A `Vector` spans several hardware registers. It supports `+ - * /` and comparisons, with another `Vector` or with a
scalar. LLVM lowers it to the host's instruction set.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pyroem.kernels.numba.compiling import detect_cpu_features

# Four accumulators of this size fill half of the register file.
VECTOR_BYTES = 256 if "+avx512f" in detect_cpu_features() else 64
TRANSPOSE_SIZE = 8  # the side of the block that `transpose_block` transposes
NARROW_LANE_COUNT = 16  # independent of the processor and the dtype

_FMA_FLAGS = ("contract",)
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """`count` floats or booleans. By default, `count` fills `VECTOR_BYTES`."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.count))


class NarrowArray(types.Array):
    """A matrix whose `Vector` has `NARROW_LANE_COUNT` lanes, which allows tiles with few rows."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype, 2, "C", name=f"NarrowArray({dtype})")

    def copy(self, **changes: Any) -> Any:
        return types.Array(self.dtype, 2, "C").copy(**changes)


register_model(NarrowArray)(models.ArrayModel)


def _get_vector_type(array: Any) -> Vector:
    return Vector(array.dtype, NARROW_LANE_COUNT if isinstance(array, NarrowArray) else None)


def _register_operation(get_result_type: Callable[..., Any]) -> Callable[..., Any]:
    """Make `emit(builder, *operands)` callable from Numba, with the type `get_result_type(*types)`.

    Scalar arguments are broadcast to the type of the first float `Vector` argument.
    """

    def register(emit: Callable[..., Any], name: Any = None) -> Any:
        name = name or emit

        def infer_type(*arguments: Any) -> Any:
            return get_result_type(*arguments) if any(isinstance(a, Vector) for a in arguments) else None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector_type = _find_float_type(*signature.args)
            operands = [
                value
                if isinstance(numba_type, Vector)
                else _broadcast(context, builder, value, numba_type, vector_type)
                for value, numba_type in zip(values, signature.args, strict=True)
            ]
            return emit(builder, *operands)

        arity = emit.__code__.co_argcount - 1
        typers = {1: lambda a: infer_type(a), 2: lambda a, b: infer_type(a, b), 3: lambda a, b, c: infer_type(a, b, c)}
        type_callable(name)(lambda _: typers[arity])
        lower_builtin(name, Vector, *[types.Any] * (arity - 1))(lower)
        if arity == 2:
            lower_builtin(name, types.Number, Vector)(lower)
        return name

    return register


def _find_float_type(*numba_types: Any) -> Any:
    return next((t for t in numba_types if isinstance(t, Vector) and t.dtype != types.boolean), None)


def _get_mask_type(*numba_types: Any) -> Vector:
    return Vector(types.boolean, _find_float_type(*numba_types).count)


def _broadcast(context: Any, builder: Any, value: Any, numba_type: Any, vector_type: Vector) -> Any:
    return _splat_scalar(builder, context.cast(builder, value, numba_type, vector_type.dtype), vector_type.count)


def _splat_scalar(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, count)(None))


def _make_constant(template: Any, value: float) -> Any:
    return template.type([value] * template.type.count)


def _get_bit_width(vector: Any) -> int:
    return 32 if isinstance(vector.type.element, ir.FloatType) else 64


def _call_intrinsic(builder: Any, name: str, return_type: Any, *operands: Any, **options: Any) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands, **options)


def _get_type_suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _make_arithmetic_emitter(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FMA_FLAGS)


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name in ("add", "sub", "mul"):
    _register_operation(_find_float_type)(_make_arithmetic_emitter(f"f{_name}"), getattr(operator, _name))
    _register_operation(_find_float_type)(_make_arithmetic_emitter(f"f{_name}"), getattr(operator, f"i{_name}"))
_register_operation(_find_float_type)(_make_arithmetic_emitter("fdiv"), operator.truediv)
for _function, _symbol in ((operator.gt, ">"), (operator.lt, "<"), (operator.eq, "==")):
    _register_operation(_get_mask_type)(_make_comparison_emitter(_symbol), _function)


@_register_operation(_find_float_type)
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    return builder.select(mask, a, b)


@_register_operation(_find_float_type)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_register_operation(_find_float_type)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_register_operation(_find_float_type)
def square(builder: Any, a: Any) -> Any:
    return builder.fmul(a, a, flags=_FMA_FLAGS)


@_register_operation(_find_float_type)
def fabs(builder: Any, a: Any) -> Any:
    return _call_intrinsic(builder, f"llvm.fabs.{_get_type_suffix(a.type)}", a.type, a)


@_register_operation(lambda a: Vector(types.float64, a.count))
def to_float64(builder: Any, a: Any) -> Any:
    return builder.fpext(a, ir.VectorType(ir.DoubleType(), a.type.count)) if _get_bit_width(a) == 32 else a


@_register_operation(lambda a: a.dtype)
def reduce_sum(builder: Any, a: Any) -> Any:
    name, element_type = f"llvm.vector.reduce.fadd.{_get_type_suffix(a.type)}", a.type.element
    return _call_intrinsic(builder, name, element_type, element_type(-0.0), a, fastmath=("reassoc",))


@_register_operation(lambda mask: types.uint64)
def to_bitmask(builder: Any, mask: Any) -> Any:
    """Bit i is set where lane i is true."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)


def _evaluate_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = _make_constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = builder.fadd(builder.fmul(value, x, flags=_FMA_FLAGS), _make_constant(x, coefficient), flags=_FMA_FLAGS)
    return value


def _bitcast_to_integers(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, ir.VectorType(ir.IntType(_get_bit_width(x)), x.type.count))


@_register_operation(_find_float_type)
def exp2(builder: Any, x: Any) -> Any:
    """2ˣ for x ≤ 0. It flushes to 0 well above the subnormal range, where multiplication is slow."""
    mantissa_bits, term_count, min_exponent = (23, 8, -100.0) if _get_bit_width(x) == 32 else (52, 13, -900.0)
    # Adding this constant rounds x to an integer, and leaves that integer in the low mantissa bits.
    rounding_constant = _make_constant(x, 1.5 * 2.0**mantissa_bits)
    rounded = builder.fadd(x, rounding_constant)
    fraction = builder.fsub(x, builder.fsub(rounded, rounding_constant))
    series = _evaluate_polynomial(builder, fraction, [math.log(2) ** n / math.factorial(n) for n in range(term_count)])
    integer_bits = _bitcast_to_integers(builder, rounded)
    result_bits = builder.add(
        _bitcast_to_integers(builder, series), builder.shl(integer_bits, _make_constant(integer_bits, mantissa_bits))
    )
    in_range = builder.fcmp_ordered(">", x, _make_constant(x, min_exponent))
    return builder.select(in_range, builder.bitcast(result_bits, x.type), _make_constant(x, 0.0))


@_register_operation(_find_float_type)
def log2(builder: Any, x: Any) -> Any:
    """log₂ x for x ≥ 1, from x = m·2ⁿ with m near 1, and log m = 2·atanh((m − 1)/(m + 1))."""
    mantissa_bits, term_count = (23, 5) if _get_bit_width(x) == 32 else (52, 10)
    bits = _bitcast_to_integers(builder, x)
    shift = _make_constant(bits, mantissa_bits)
    n = builder.ashr(builder.sub(bits, _bitcast_to_integers(builder, _make_constant(x, math.sqrt(0.5)))), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(n, shift)), x.type)
    t = builder.fdiv(builder.fsub(m, _make_constant(x, 1.0)), builder.fadd(m, _make_constant(x, 1.0)))
    series = _evaluate_polynomial(
        builder, builder.fmul(t, t), [2 / math.log(2) / (2 * i + 1) for i in range(term_count)]
    )
    return builder.fadd(builder.fmul(t, series, flags=_FMA_FLAGS), builder.sitofp(n, x.type), flags=_FMA_FLAGS)


@intrinsic
def replace_low_bits(_: Any, vector: Any, mask: Any, value: Any) -> Any:
    """`vector`, with the mantissa bits in `mask` set to the integer `value`. The result still compares as a float."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = _bitcast_to_integers(builder, values[0])
        low_mask, low_bits = (_splat_integer(builder, scalar, bits) for scalar in values[1:])
        return builder.bitcast(builder.or_(builder.and_(bits, builder.not_(low_mask)), low_bits), values[0].type)

    return vector(vector, types.int64, types.int64), emit


@intrinsic
def get_low_bits(_: Any, vector: Any, mask: Any) -> Any:
    """The `value` of `replace_low_bits` in each lane, as a float."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = _bitcast_to_integers(builder, values[0])
        return builder.sitofp(builder.and_(bits, _splat_integer(builder, values[1], bits)), values[0].type)

    return vector(vector, types.int64), emit


def _splat_integer(builder: Any, value: Any, template: Any) -> Any:
    return _splat_scalar(builder, builder.trunc(value, template.type.element), template.type.count)


def _get_address(context: Any, builder: Any, signature: Any, values: Any, pointee_type: Any) -> Any:
    """A pointer of `pointee_type` to `array[i, j]`, where `values[:3]` are `array`, `i` and `j`."""
    numba_type = signature.args[0]
    array = context.make_array(numba_type)(context, builder, values[0])
    index = [context.cast(builder, values[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, numba_type, array, index)
    return builder.bitcast(pointer, pointee_type.as_pointer())


@intrinsic
def as_narrow(_: Any, array: Any) -> Any:
    """View `array` as a `NarrowArray`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, values[0])

    return NarrowArray(array.dtype)(array), emit


@intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    """The number of elements of `array` in one `Vector`."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, _get_vector_type(array).count)


@intrinsic
def splat(_: Any, array: Any, value: Any) -> Any:
    """A `Vector` with `value` in every lane, in the dtype of `array`."""
    vector_type = _get_vector_type(array)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[1], value, vector_type)

    return vector_type(array, value), emit


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """`array[i, j : j + lane_count]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(_get_address(context, builder, signature, values, vector_type), align=1, typ=vector_type)

    return _get_vector_type(array)(array, i, j), emit


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, vector: Any) -> Any:
    """`array[i, j : j + lane_count] = vector`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _get_address(context, builder, signature, values, values[3].type), align=1)

    return types.none(array, i, j, _get_vector_type(array)), emit


@intrinsic
def accumulate(_: Any, array: Any, i: Any, j: Any, vector: Any) -> Any:
    """`array[i, j : j + len(vector)] += vector`, for a `vector` of any length in the dtype of `array`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_address(context, builder, signature, values, values[3].type)
        builder.store(builder.fadd(builder.load(address, align=1, typ=values[3].type), values[3]), address, align=1)

    return types.none(array, i, j, Vector(array.dtype, vector.count)), emit


@intrinsic
def transpose_block(_: Any, source: Any, i: Any, j: Any, target: Any, column: Any) -> Any:
    """`target[j : j + n, column : column + n] = source[i : i + n, j : j + n].T`, where n is `TRANSPOSE_SIZE`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        vector_type, half = ir.VectorType(context.get_value_type(source.dtype), TRANSPOSE_SIZE), TRANSPOSE_SIZE // 2

        def get_row_address(numba_type: Any, array: Any, row: Any, row_offset: int, start: Any) -> Any:
            operands = (array, builder.add(row, row.type(row_offset)), start)
            return _get_address(context, builder, types.none(numba_type, types.intp, types.intp), operands, vector_type)

        rows = [
            builder.load(get_row_address(source, values[0], values[1], n, values[2]), align=1, typ=vector_type)
            for n in range(TRANSPOSE_SIZE)
        ]
        shuffle_masks = [
            ir.VectorType(_I32, TRANSPOSE_SIZE)(
                [n // 2 + n % 2 * TRANSPOSE_SIZE + offset for n in range(TRANSPOSE_SIZE)]
            )
            for offset in (0, half)
        ]
        # log₂(n) rounds of interleaving the first half of the rows with the second half transpose the block.
        for _round in range(TRANSPOSE_SIZE.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[n], rows[n + half], mask) for n in range(half) for mask in shuffle_masks
            ]
        for n, value in enumerate(rows):
            builder.store(value, get_row_address(target, values[3], values[2], n, values[4]), align=1)

    return types.none(source, types.intp, types.intp, target, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, i: Any, j: Any) -> Any:
    """Prefetch the cache line of `array[i, j]`. An out-of-bounds index is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_address(context, builder, signature, values, ir.IntType(8))
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return types.none(array, i, j), emit


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    return types.intp(types.uint64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.intp(types.uint64), lambda _, builder, __, values: builder.ctpop(values[0])
