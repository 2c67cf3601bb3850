"""What every back end's schedule must keep to."""

import collections


def check_prerequisites(works):
    """An item waits for exactly the earlier work indices that write its rows."""
    writers, rows_of_tile = collections.Counter(), {}
    for work in works:
        assert rows_of_tile.setdefault(work.token_tile, (work.first_row, work.rows)) == (work.first_row, work.rows)
        assert work.prerequisites == (writers[work.token_tile] if work.gemm == 1 else 0)
        writers[work.token_tile] += work.gemm == 0
    assert [work.gemm for work in works] == sorted(work.gemm for work in works)
