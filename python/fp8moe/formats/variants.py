"""A name for each format with each of its choices of groups and zero points, for commands that make weights up."""

from typing import NamedTuple

from fp8moe.formats.table import FORMATS, INT4_GROUPS, WHOLE_ROW


class Variant(NamedTuple):
    """The arguments of `quantize`."""

    format: str
    group_size: int | None = None
    symmetric: bool = True


def int4_name(group_size: int | None, symmetric: bool) -> str:
    groups = "" if group_size in (None, INT4_GROUPS[0]) else "-row" if group_size == WHOLE_ROW else f"-g{group_size}"
    return f"int4{groups}{'' if symmetric else '-zp'}"


VARIANTS = {format: Variant(format) for format in FORMATS} | {
    int4_name(size, symmetric): Variant("int4", size, symmetric)
    for symmetric in (True, False)
    for size in (None, *INT4_GROUPS[1:], WHOLE_ROW)
}
