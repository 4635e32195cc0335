"""The tensor element types that a workload may name."""

from typing import NamedTuple

from ckptbench.errors import unknown_name


class DType(NamedTuple):
    size_bytes: int
    safetensors: str


DTYPES = {
    "float64": DType(8, "F64"),
    "float32": DType(4, "F32"),
    "float16": DType(2, "F16"),
    "bfloat16": DType(2, "BF16"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e8m0fnu": DType(1, "F8_E8M0"),
    "complex64": DType(8, "C64"),
    "int64": DType(8, "I64"),
    "int32": DType(4, "I32"),
    "int16": DType(2, "I16"),
    "int8": DType(1, "I8"),
    "uint64": DType(8, "U64"),
    "uint32": DType(4, "U32"),
    "uint16": DType(2, "U16"),
    "uint8": DType(1, "U8"),
    "bool": DType(1, "BOOL"),
}
_ALIASES = {dtype.safetensors.lower(): name for name, dtype in DTYPES.items()} | {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "fp8": "float8_e4m3fn",
    "half": "float16",
    "float": "float32",
}


def dtype_name(typed: str) -> str:
    name = typed.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise unknown_name("dtype", typed, DTYPES)
    return name
