"""Argument checks whose errors name the argument, what was expected and what arrived."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES)
VALUE_DTYPES = (*FLOAT_DTYPES, torch.float64)  # what can be quantized, and dequantized to


def either(choices: Iterable[object]) -> str:
    """'a', 'a or b', 'a, b or c'."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def shape_error(name: str, expected: str, got: Sequence[int]) -> ValueError:
    return ValueError(f"{name}: expected shape {expected}, got {list(got)}")


def check_tensor(name: str, tensor: object, dtypes: Collection[torch.dtype], device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {either(dtypes)}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected device {device}, got {tensor.device}")


def check_value_dtype(dtype: object) -> None:
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"dtype: expected {either(VALUE_DTYPES)}, got {dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise shape_error(name, str(list(shape)), tensor.shape)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name}: expected {either(repr(choice) for choice in choices)}, got {value!r}")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, (float, int)):
        raise TypeError(f"{name}: expected a float, got {type(value).__name__}")


def check_positive(name: str, value: float) -> None:
    """The value must still be positive and finite once a kernel holds it as a float32."""
    check_number(name, value)
    float32 = torch.finfo(torch.float32)
    if not float32.tiny <= value <= float32.max:
        raise ValueError(f"{name}: expected a positive number in float32's range, got {value}")


def check_size(name: str, value: object, least: int = 0) -> None:
    if not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
