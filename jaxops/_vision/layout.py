"""Finds the axes of an array from its `data_format`."""

from typing import NamedTuple

NAMED = ("CHANNELS_FIRST", "CHANNELS_LAST")
_FORMS = 'one letter per axis, such as "NCHW" or "NTHWC", "channels_first" or "channels_last"'


class Layout(NamedTuple):
    """The axes that a `data_format` names, and a phrase that describes the array in errors."""

    channel: int
    time: int | None
    batch: int | None
    description: str

    @property
    def stream_axes(self) -> tuple[int, ...]:
        return () if self.batch is None else (self.batch,)

    @property
    def frame_axes(self) -> tuple[int, ...]:
        """The `N` and `T` axes, as far as there are any, in the layout's order."""
        return tuple(sorted(axis for axis in (self.batch, self.time) if axis is not None))


def read_letters(op: str, data_format: object) -> str:
    """Returns `data_format` in capitals, or raises if it fits no array."""
    if not isinstance(data_format, str):
        raise TypeError(f"{op}: data_format={data_format!r} is not a string. Pass {_FORMS}.")
    if (letters := data_format.upper()) in NAMED:
        return letters
    if not (letters.isascii() and letters.isalpha()):
        raise ValueError(f'{op}: data_format="{data_format}" is not known. Pass {_FORMS}.')
    if letters.count("C") != 1 or letters.count("T") > 1 or letters.count("N") > 1:
        raise ValueError(
            f'{op}: data_format="{data_format}" must have exactly one C, and at most one N and '
            f"one T. Pass {_FORMS}."
        )
    return letters


def read_layout(op: str, name: str, shape: tuple[int, ...], data_format: object) -> Layout:
    """Returns the layout of the argument `name`, or raises if `data_format` does not fit it."""
    letters, rank = read_letters(op, data_format), len(shape)
    description = f'{name} (shape {shape}, data_format "{data_format}")'

    if letters in NAMED:
        if rank < 2:
            raise ValueError(
                f"{op}: {description} needs a batch axis and a channel axis. "
                'For a lone vector of channels, pass data_format="C".'
            )
        return Layout(1 if letters == "CHANNELS_FIRST" else rank - 1, None, 0, description)

    if len(letters) != rank:
        raise ValueError(
            f'{op}: data_format="{data_format}" names {len(letters)} axes, but {name} has rank '
            f"{rank} (shape {shape}). Pass {_FORMS}."
        )
    axes = {letter: axis for axis, letter in enumerate(letters)}
    return Layout(axes["C"], axes.get("T"), axes.get("N"), description)


def channels_last_hint(layout: Layout, rank: int) -> str:
    """A sentence for an error that the wrong layout may have caused."""
    if layout.channel == rank - 1:
        return ""
    return f' If x is channels-last, pass data_format="{"NHWC" if rank == 4 else "channels_last"}".'
