"""Names the paths through sm80's kernels that a schedule takes, so that tests can show what their cases reach."""

import itertools


def paths_of(sm80, tile_id, shapes, works):
    """`shapes` holds each GEMM's slabs and chunks."""
    tile, paths = sm80.tile(tile_id), set()
    for gemm, group in itertools.groupby(works, lambda work: work.gemm):
        items, (slabs, chunks) = list(group), shapes[gemm]
        for work in items:
            left = slabs - work.first_slab
            # The first item is whole, unless all of them are pieces.
            is_piece = work.parts > items[0].parts or (
                work.rounds < items[0].rounds and left > work.rounds * sm80.WARPS
            )
            conditions = {
                f"{work.parts} parts": True,
                "idle part": (work.parts - 1) * work.part_chunks >= chunks,
                "rounds": work.rounds > 1,
                "ragged rounds": work.rounds > 1 and left < work.rounds * sm80.WARPS,
                "rounds of one chunk": work.rounds > 1 and chunks == 1,
                "tail of fewer rounds": is_piece and work.parts == 1,
                "tail of more parts": is_piece and work.parts > 1,
                "empty piece": left <= 0,
                f"look-ahead in GEMM {gemm}": work.looks_ahead,
                "look-ahead after rounds": work.looks_ahead and work.rounds > 1,
            }
            paths.update(name for name, holds in conditions.items() if holds)
            shares = work.multiplied.reshape(-1, 4).tolist()
            for tokens in {tokens if slab < slabs else 0 for slab, _, _, tokens in shares}:
                paths.add(f"{min(count for count in tile.block_counts if count * sm80.TOKEN_BLOCK >= tokens)} blocks")

    token_tiles = sorted({(work.token_tile, work.expert, work.rows) for work in works})
    for (_, expert, rows), (_, next_expert, _) in itertools.pairwise(token_tiles):
        if expert == next_expert and rows < tile.rows:
            paths.add("evened")
    return paths


def every_path(sm80, tile_id):
    tile = sm80.tile(tile_id)
    paths = {
        "1 parts",
        "rounds",
        "ragged rounds",
        "rounds of one chunk",
        "tail of fewer rounds",
        "empty piece",
        "evened",
    }
    paths |= {f"{count} blocks" for count in tile.block_counts}
    if tile.splits_k:
        paths |= {"2 parts", "4 parts", "8 parts", "idle part", "tail of more parts"}
    if tile_id == sm80.WIDE:  # the other kernels ignore the flag
        paths |= {"look-ahead in GEMM 0", "look-ahead in GEMM 1", "look-ahead after rounds"}
    return paths
