"""What differs between the languages, apart from their templates. The limits are those of ExecuTorch 1.4."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lowerkit.cli.wrappers import escaping, names


@dataclass(frozen=True)
class Language:
    """A language, and what ExecuTorch's `Module` can do in it.

    Attributes:
        suffixes: Those of its source files. A new file gets the first.
        style: How it spells a function or a variable.
        reserved: The words that cannot be identifiers, beyond those that a template uses itself.
        tensors: By its dtype, the type of a tensor's elements, and how ExecuTorch names or reads them.
        scalars: By its kind, the type of a value that is no tensor, and how it is read from ExecuTorch's value.
        takes_none: An input or an output may be None.
        shares_state: Its `Module` can run methods that share state.
        reads_ptd: Its `Module` takes a file of weights.
    """

    name: str
    suffixes: tuple[str, ...]
    style: names.Style
    reserved: str
    quote: Callable[[str], str]
    int_suffix: str
    float_suffix: str
    infinity: str
    nan: str
    tensors: Mapping[str, tuple[str, str]]
    scalars: Mapping[str, tuple[str, str]]
    takes_none: bool = False
    shares_state: bool = False
    reads_ptd: bool = True

    def write_literal(self, value: bool | int | float | str, *, is_float32: bool = False) -> str:
        if isinstance(value, str):
            return self.quote(value)
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int):
            return escaping.write_int(value, self.int_suffix)
        return escaping.write_float(value, self.float_suffix if is_float32 else "", self.infinity, self.nan)


_KOTLIN = Language(
    name="Kotlin",
    suffixes=(".kt",),
    style=names.camel_case,
    # After the keywords come the methods that every object has.
    reserved="""as break class continue do else false for fun if in interface is null object package return super this
        throw true try typealias typeof val var when while
        clone equals finalize getClass hashCode notify notifyAll toString wait""",
    quote=escaping.quote_kotlin,
    int_suffix="L",
    float_suffix="f",
    infinity="Double.POSITIVE_INFINITY",
    nan="Double.NaN",
    tensors={
        "uint8": ("ByteArray", "dataAsUnsignedByteArray"),
        "int8": ("ByteArray", "dataAsByteArray"),
        "int32": ("IntArray", "dataAsIntArray"),
        "int64": ("LongArray", "dataAsLongArray"),
        "float16": ("ShortArray", "dataAsShortArray"),
        "float32": ("FloatArray", "dataAsFloatArray"),
        "float64": ("DoubleArray", "dataAsDoubleArray"),
    },
    scalars={
        "int": ("Long", "toInt()"),
        "double": ("Double", "toDouble()"),
        "bool": ("Boolean", "toBool()"),
        "string": ("String", "toStr()"),
    },
    reads_ptd=False,
)
_SWIFT_ELEMENTS = {
    "uint8": "UInt8",
    "int8": "Int8",
    "int16": "Int16",
    "int32": "Int32",
    "int64": "Int64",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "float32": "Float",
    "float64": "Double",
    "bool": "Bool",
}
_SWIFT = Language(
    name="Swift",
    suffixes=(".swift",),
    style=names.camel_case,
    reserved="""as associatedtype async await borrowing break case catch class consuming continue default defer deinit
        do else enum extension fallthrough false fileprivate for func guard if import in init inout internal is let nil
        nonisolated open operator precedencegroup private protocol public repeat rethrows return self static struct
        subscript super switch throw throws true try typealias var where while Any AnyObject Protocol Self Type""",
    quote=escaping.quote_swift,
    int_suffix="",
    float_suffix="",
    infinity="Double.infinity",
    nan="Double.nan",
    tensors={dtype: (f"Tensor<{element}>", "") for dtype, element in _SWIFT_ELEMENTS.items()}
    | dict.fromkeys(("float16", "bfloat16", "complex64", "complex128"), ("AnyTensor", "")),
    scalars={
        "int": ("Int", "integer"),
        "double": ("Double", "double"),
        "bool": ("Bool", "boolean"),
        "string": ("String", 'string ?? ""'),
    },
)
_CPP = Language(
    name="C++",
    suffixes=(".h", ".hpp"),
    style=names.snake_case,
    # After the keywords come the macros in lower case that compilers and C libraries define.
    reserved="""alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
        class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
        default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int
        long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
        reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template
        this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile
        wchar_t while xor xor_eq
        alloca assert errno far i386 linux major makedev math_errhandling max min minor near offsetof sched_priority
        setjmp stderr stdin stdout unix va_arg va_copy va_end va_start""",
    quote=escaping.quote_cpp,
    int_suffix="",
    float_suffix="f",
    infinity="INFINITY",
    nan="NAN",
    tensors={
        "uint8": ("uint8_t", "Byte"),
        "int8": ("int8_t", "Char"),
        "int16": ("int16_t", "Short"),
        "int32": ("int32_t", "Int"),
        "int64": ("int64_t", "Long"),
        "uint16": ("uint16_t", "UInt16"),
        "uint32": ("uint32_t", "UInt32"),
        "float16": ("executorch::aten::Half", "Half"),
        "bfloat16": ("executorch::aten::BFloat16", "BFloat16"),
        "float32": ("float", "Float"),
        "float64": ("double", "Double"),
        "complex64": ("executorch::aten::complex<float>", "ComplexFloat"),
        "complex128": ("executorch::aten::complex<double>", "ComplexDouble"),
        # A vector of bool packs its elements into bits, and the runtime has a byte for each.
        "bool": ("uint8_t", "Bool"),
    },
    scalars={
        "int": ("int64_t", "toInt()"),
        "double": ("double", "toDouble()"),
        "bool": ("bool", "toBool()"),
        "string": ("std::string", "toString()"),
    },
    takes_none=True,
    shares_state=True,
)
LANGUAGES = {"kotlin": _KOTLIN, "swift": _SWIFT, "cpp": _CPP}
