"""torch's dtypes by name, for messages and files."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Not the quantized ones, whose bytes mean nothing without a scale.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
