// Exposes what sm80 works out for a call: its tiles, its tickets and its scratch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "plan.h"
#include "sm80/workspace.h"

namespace fp8moe::sm80 {

// An object with these attributes. It is far quicker to compile than a bound class.
inline pybind11::object record(std::initializer_list<std::pair<const char*, int64_t>> fields) {
  const pybind11::object result = pybind11::module_::import("types").attr("SimpleNamespace")();
  for (const auto& [name, value] : fields) result.attr(name) = value;
  return result;
}

template <class Visit>
auto with_tile(bool is_wide, Visit visit) {
  return is_wide ? visit(Wide{}) : visit(Narrow{});
}

template <int... kCounts>
pybind11::tuple as_tuple(std::integer_sequence<int, kCounts...>) {
  return pybind11::make_tuple(kCounts...);
}

inline pybind11::object describe_tiles(bool is_wide, bool is_deep, int decoder, int multiprocessors, int shared_bytes) {
  const TileChoice choice{.is_wide = is_wide, .is_deep = is_deep};
  const int bytes = block_bytes(DecoderId(decoder));
  const Ring ring = choice.ring(bytes);
  return with_tile(is_wide, [&]<class Tile>(Tile) {
    const pybind11::object result = record({{"is_compiled", !is_wide || has_wide_tile(DecoderId(decoder))},
                                            {"tile_rows", choice.tile_rows()},
                                            {"token_rows", ring.token_rows},
                                            {"stages", ring.stages},
                                            {"stage_bytes", ring.stage_bytes},
                                            {"shared_bytes", ring.shared_bytes()},
                                            {"ctas", choice.ctas({multiprocessors, shared_bytes}, bytes)},
                                            {"warp_slabs", Tile::kWarpSlabs}});
    result.attr("block_counts") = as_tuple(typename Tile::BlockCounts{});
    return result;
  });
}

inline std::pair<bool, bool> choose(int multiprocessors, int shared_bytes, float ridge, int decoder, float mean_rows,
                                    int64_t most_rows, bool allows_wide) {
  const TileChoice choice =
      choose_tiles({multiprocessors, shared_bytes, ridge}, DecoderId(decoder), mean_rows, most_rows, allows_wide);
  return {choice.is_wide, choice.is_deep};
}

inline pybind11::list describe_shares(const Work& work, bool is_wide) {
  pybind11::list shares;
  for (int warp = 0; warp < kWarps; ++warp) {
    const WarpShare share = with_tile(is_wide, [&]<class Tile>(Tile) { return WarpShare::of<Tile>(work, warp); });
    shares.append(record(
        {{"slab", share.slab}, {"part", share.part}, {"first_token", share.first_token}, {"tokens", share.tokens}}));
  }
  return shares;
}

// The work of every ticket, until the schedule says that none is left.
inline pybind11::list list_work(const std::vector<int>& counts, std::pair<int, int> first, std::pair<int, int> second,
                                bool is_wide, int tile_rows, int ctas, bool splits_k) {
  const std::vector<Band> bands = plan_bands(counts, tile_rows);
  const ScheduleShape shape{
      .gemms = {{first.first, first.second}, {second.first, second.second}}, .ctas = ctas, .splits_k = splits_k};
  const Schedule tickets(shape, tile_rows, bands.size(), std::ranges::max(counts));
  pybind11::list all;
  for (Work work; (work = tickets.work(all.size(), bands.data())).gemm != kGemms;) {
    const pybind11::object item = record({{"gemm", work.gemm},
                                          {"expert", work.expert},
                                          {"first_row", work.first_row},
                                          {"rows", work.rows},
                                          {"token_tile", work.token_tile},
                                          {"first_slab", work.first_slab},
                                          {"parts", 1 << work.log2_parts},
                                          {"part_chunks", work.part_chunks},
                                          {"prerequisites", work.prerequisites}});
    item.attr("shares") = describe_shares(work, is_wide);
    all.append(item);
  }
  return all;
}

inline pybind11::object region_starts(int experts, int width, int hidden_width, int64_t tokens, int top_k, bool routes,
                                      bool converts_input) {
  const Workspace space({experts, width, hidden_width, width, tokens, top_k, routes, converts_input, true}, nullptr);
  const auto at = [](const void* pointer) { return int64_t(reinterpret_cast<uintptr_t>(pointer)); };
  return record({{"counters", at(space.plan.counters)},
                 {"tile_count", at(space.plan.tile_count)},
                 {"most_rows", at(space.plan.most_rows)},
                 {"bands", at(space.plan.bands)},
                 {"row_of_pair", at(space.row_of_pair)},
                 {"token_of_row", at(space.token_of_row)},
                 {"weight_of_row", at(space.weight_of_row)},
                 {"input", at(space.input.data)},
                 {"hidden", at(space.hidden.data)},
                 {"unsummed", at(space.unsummed.data)},
                 {"end", space.bytes()}});
}

inline void bind_launch(pybind11::module_ module) {
  module.def("tiles", &describe_tiles);
  module.def("choose_tiles", &choose);
  module.def("schedule", &list_work);
  module.def("workspace", &region_starts);
  module.attr("TILE_SLABS") = kTileSlabs;
  module.attr("TOKEN_BLOCK") = kTokenBlock;
  module.attr("WARP_BLOCKS") = kWarpBlocks;
  module.attr("READY_COUNTERS") = kReadyCounters;
}

}  // namespace fp8moe::sm80
