// Exposes what sm80 works out for a call: its tiles, its work indices and its scratch.
#pragma once

#include <pybind11/numpy.h>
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

template <int... kCounts>
pybind11::tuple as_tuple(std::integer_sequence<int, kCounts...>) {
  return pybind11::make_tuple(kCounts...);
}

inline pybind11::object describe_tile(int tile) {
  return with_tile(TileId(tile), [&]<class Tile>(Tile) {
    const pybind11::object result =
        record({{"rows", tile_rows(TileId(tile))}, {"warp_slabs", Tile::kWarpSlabs}, {"splits_k", Tile::kSplitsK}});
    result.attr("block_counts") = as_tuple(typename Tile::BlockCounts{});
    return result;
  });
}

inline pybind11::object describe_pipeline(int tile, int decoder, int multiprocessors, int shared_bytes) {
  return with_tile(TileId(tile), [&]<class Tile>(Tile) {
    return with_decoder(DecoderId(decoder), [&]<class Decoder>(Decoder) {
      return record({{"stages", Pipeline<Decoder, Tile>::kStages},
                     {"stage_bytes", Pipeline<Decoder, Tile>::kStageBytes},
                     {"shared_bytes", Pipeline<Decoder, Tile>::kSharedBytes},
                     {"ctas", resident_ctas<Decoder, Tile>({multiprocessors, shared_bytes})}});
    });
  });
}

inline int choose(int multiprocessors, int shared_bytes, float ridge, int decoder, float mean_rows, int64_t most_rows,
                  bool allows_wide) {
  return int(
      choose_tile({multiprocessors, shared_bytes, ridge}, DecoderId(decoder), mean_rows, most_rows, allows_wide));
}

// [round][warp] of (slab, part, first token, tokens).
template <class ShareOf>
pybind11::array_t<int> list_shares(const Work& work, ShareOf share_of) {
  std::vector<int> fields;
  for (int i = 0; i < work.rounds * kWarps; ++i) {
    const auto share = share_of(work, i % kWarps, i / kWarps);
    fields.insert(fields.end(), {share.slab, share.part, share.first_token, share.tokens});
  }
  return pybind11::array_t<int>({work.rounds, kWarps, 4}, fields.data());
}

// The work of every work index, until the schedule says that none is left.
inline pybind11::list list_work(const std::vector<int>& counts, std::pair<int, int> first, std::pair<int, int> second,
                                int tile, int ctas, bool splits_k) {
  const std::vector<RasterGroup> raster_groups = plan_raster_groups(counts, tile_rows(TileId(tile)));
  const ScheduleShape shape{
      .gemms = {{first.first, first.second}, {second.first, second.second}}, .ctas = ctas, .splits_k = splits_k};
  return with_tile(TileId(tile), [&]<class Tile>(Tile) {
    const TileScheduler<Tile> scheduler(shape, raster_groups.size(), std::ranges::max(counts));
    pybind11::list all;
    for (Work work; (work = scheduler.work(shape, all.size(), raster_groups.data())).gemm != kGemms;) {
      const pybind11::object item = record({{"gemm", work.gemm},
                                            {"expert", work.expert},
                                            {"first_row", work.first_row},
                                            {"rows", work.rows},
                                            {"token_tile", work.token_tile},
                                            {"first_slab", work.first_slab},
                                            {"rounds", work.rounds},
                                            {"parts", 1 << work.log2_parts},
                                            {"part_chunks", work.part_chunks},
                                            {"prerequisites", work.prerequisites},
                                            {"looks_ahead", work.looks_ahead}});
      item.attr("loaded") = list_shares(work, WarpShare<Tile>::loaded);
      item.attr("multiplied") = list_shares(work, WarpShare<Tile>::multiplied);
      all.append(item);
    }
    return all;
  });
}

inline pybind11::object region_starts(int experts, int width, int intermediate_size, int64_t tokens, int top_k,
                                      bool routes, bool converts_input) {
  const Workspace space({experts, width, intermediate_size, width, tokens, top_k, routes, converts_input, true},
                        nullptr);
  const auto at = [](const void* pointer) { return int64_t(reinterpret_cast<uintptr_t>(pointer)); };
  return record({{"counters", at(space.plan.counters)},
                 {"tile_count", at(space.plan.tile_count)},
                 {"most_rows", at(space.plan.most_rows)},
                 {"raster_groups", at(space.plan.raster_groups)},
                 {"row_of_pair", at(space.row_of_pair)},
                 {"token_of_row", at(space.token_of_row)},
                 {"weight_of_row", at(space.weight_of_row)},
                 {"input", at(space.input.data)},
                 {"intermediate", at(space.intermediate.data)},
                 {"expert_outputs", at(space.expert_outputs.data)},
                 {"end", space.bytes()}});
}

inline void bind_launch(pybind11::module_ module) {
  module.def("tile", &describe_tile);
  module.def("pipeline", &describe_pipeline);
  module.def("has_wide_tile", +[](int decoder) { return has_wide_tile(DecoderId(decoder)); });
  module.def("choose_tile", &choose);
  module.def("schedule", &list_work);
  module.def("workspace", &region_starts);
  module.attr("NARROW") = int(TileId::kNarrow);
  module.attr("MEDIUM") = int(TileId::kMedium);
  module.attr("WIDE") = int(TileId::kWide);
  module.attr("TILES") = pybind11::make_tuple(int(TileId::kNarrow), int(TileId::kMedium), int(TileId::kWide));
  module.attr("WARPS") = kWarps;
  module.attr("TOKEN_BLOCK") = kTokenBlock;
  module.attr("READY_COUNTERS") = kReadyCounters;
}

}  // namespace fp8moe::sm80
