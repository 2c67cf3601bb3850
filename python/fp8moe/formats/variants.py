"""A name for each format with each of its choices of groups and zero points, for commands that make weights up."""

from typing import NamedTuple

from fp8moe.formats.table import FORMATS, INT4_GROUPS, WHOLE_ROW


class Variant(NamedTuple):
    """The arguments of `quantize`."""

    format: str
    group_size: int | None = None
    symmetric: bool = True


_INT4_NAMES = {None: "int4", **{size: f"int4-g{size}" for size in INT4_GROUPS[1:]}, WHOLE_ROW: "int4-row"}
VARIANTS = {format: Variant(format) for format in FORMATS} | {
    name + suffix: Variant("int4", size, symmetric)
    for suffix, symmetric in (("", True), ("-zp", False))
    for size, name in _INT4_NAMES.items()
}
