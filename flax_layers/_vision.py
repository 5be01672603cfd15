"""Checks the settings of the shuffles and shifts, as far as that needs no input."""

from jaxops._for_layers import as_int, read_folds, read_letters
from jaxops._for_layers import read_settings as check_pixels

__all__ = ["check_pixels", "check_shift", "check_shuffle"]


def check_shuffle(layer: str, groups: int, data_format: str) -> None:
    as_int(layer, "groups", groups, minimum=1)
    read_letters(layer, data_format)


def check_shift(
    layer: str,
    seg_num: int | None,
    shift_ratio: float,
    data_format: str,
    convention: str,
    causal: bool,
) -> None:
    read_letters(layer, data_format)
    if seg_num is not None:
        as_int(layer, "seg_num", seg_num, minimum=1)
    read_folds(layer, shift_ratio, convention, causal)
