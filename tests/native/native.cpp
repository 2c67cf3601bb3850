// Exposes the kernels' own layout, scheduling and workspace code, so that it is tested without a GPU.
// The other back ends' and the dense kernels' are submodules, as a second library would compile pybind11 again.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "dense.h"
#include "dequant.h"
#include "plan.h"
#include "sm80_launch.h"
#include "sm90/w4a8/workspace.h"
#include "sm90/w8a8/small_batch/arguments.h"
#include "sm90/w8a8/workspace.h"
#include "sm90/weight_only/small_batch/arguments.h"
#include "sm90/weight_only/workspace.h"
#include "triton_launch.h"
#include "w4a8.h"

namespace py = pybind11;
using namespace fp8moe;
using namespace fp8moe::sm90;
using w8a8::MatrixLayout, w8a8::WeightLayout;

namespace {

py::array_t<int64_t> offsets(const MatrixLayout& layout) {
  py::array_t<int64_t> result({layout.rows, layout.depth});
  for (int row = 0; row < layout.rows; ++row) {
    for (int column = 0; column < layout.depth; ++column) result.mutable_at(row, column) = layout.offset(row, column);
  }
  return result;
}

// What a CTA, or each of a pair, makes of every work index, until the schedule says that none is left.
template <class Tiling>
std::vector<Work> schedule(const std::vector<int>& counts, std::pair<int, int> first, std::pair<int, int> second,
                           int tile_rows, int ctas, bool splits_k, int cluster, int leaving_ctas, int most_rows,
                           int first_split_rows) {
  const std::vector<RasterGroup> raster_groups = plan_raster_groups(counts, tile_rows);
  const ScheduleShape shape{.gemms = {{first.first, first.second, true}, {second.first, second.second, true}},
                            .tile_rows = tile_rows,
                            .cluster = cluster,
                            .ctas_per_sm = 1,
                            .ctas = ctas,
                            .splits_k = splits_k,
                            .first_split_rows = first_split_rows,
                            .leaving_ctas = leaving_ctas};
  const TileScheduler<Tiling> scheduler(shape, raster_groups.size(), most_rows);
  const int sharers = scheduler.works_in_pairs() ? 2 : 1;  // otherwise a cluster's CTAs each fetch their own index
  std::vector<Work> all;
  for (Work work;
       (work = scheduler.work(all.size() / sharers, all.size() % cluster, raster_groups.data())).gemm != kGemms;)
    all.push_back(work);
  return all;
}

template <class Tiling>
void bind_schedule(py::module_& module, const char* name) {
  using namespace py::literals;
  module.def(name, &schedule<Tiling>, "counts"_a, "first"_a, "second"_a, "tile_rows"_a, "ctas"_a, "splits_k"_a,
             "cluster"_a, "leaving_ctas"_a, "most_rows"_a = INT32_MAX, "first_split_rows"_a = kSplitRows);
}

// The CTAs of a cluster, and [CTA, tile, expert group, block] for each block that the small-batch kernel multiplies.
std::pair<int, std::vector<std::array<int, 4>>> small_batch_blocks(int gemm, const WeightLayout& layout, int pairs,
                                                                   int expert_groups, int multiprocessors) {
  const small_batch::ScheduleShape shape = w8a8::choose_small_batch_schedule(gemm, layout, pairs, multiprocessors);
  std::vector<std::array<int, 4>> all;
  for (int cta = 0; cta < int(shape.clusters.value() << shape.log2_cluster); ++cta) {
    const small_batch::Schedule own(shape, expert_groups, cta);
    for (int i = 0; i < own.tiles * own.steps * small_batch::kStepBlocks; ++i) {
      const int step = i / small_batch::kStepBlocks;
      const small_batch::Tile tile = own.tile(step / own.steps);
      const small_batch::Block block = own.block(tile, step % own.steps, i % small_batch::kStepBlocks);
      if (!block.is_padding) all.push_back({cta, tile.index, block.expert_group, block.index});
    }
  }
  return {1 << shape.log2_cluster, all};
}

void for_each_run(const weight_only::Share& share, int warp, auto apply) {
  auto [run, left] = share.stretch(warp);
  for (; left > 0; run = share.run_after(run, left)) apply(run), left -= run.blocks();
}

// The same for the weight-only one, whose tiles are slabs and whose blocks are chunks.
std::pair<int, std::vector<std::array<int, 4>>> weight_only_small_batch_blocks(int gemm, int slabs, int chunks,
                                                                               int pairs, int expert_groups,
                                                                               int multiprocessors) {
  const small_batch::ScheduleShape shape =
      weight_only::choose_small_batch_schedule(gemm, slabs, chunks, pairs, multiprocessors);
  std::vector<std::array<int, 4>> all;
  for (int i = 0; i < shape.ctas() * weight_only::kSmallBatchWarps; ++i) {
    const int cta = i / weight_only::kSmallBatchWarps;
    const weight_only::Share share(shape, expert_groups, cta);
    for_each_run(share, i % weight_only::kSmallBatchWarps, [&](const weight_only::Run& run) {
      for (int chunk = run.first_chunk; chunk < run.end_chunk; ++chunk)
        all.push_back({cta, run.slab, run.expert_group, chunk});
    });
  }
  return {1 << shape.log2_cluster, all};
}

// [segment, warp, first column] where one CTA of the first GEMM adds up its runs, and where it then looks for sums.
using SumPlaces = std::vector<std::array<int, 3>>;
std::pair<SumPlaces, SumPlaces> weight_only_small_batch_sums(int slabs, int chunks, int pairs, int expert_groups,
                                                             int multiprocessors, int cta) {
  const small_batch::ScheduleShape shape =
      weight_only::choose_small_batch_schedule(0, slabs, chunks, pairs, multiprocessors);
  const weight_only::Share share(shape, expert_groups, cta % shape.ctas());
  SumPlaces written, read;
  for (int warp = 0; warp < weight_only::kSmallBatchWarps; ++warp) {
    for_each_run(share, warp, [&](const weight_only::Run& run) {
      written.push_back({run.index, warp, share.first_column(warp, run.index)});
    });
    for (int segment = 0; segment < share.results(); ++segment) {
      if (share.owns_columns(warp, segment)) read.push_back({segment, warp, share.first_column(warp, segment)});
    }
  }
  return {written, read};
}

Strategy weight_only_strategy(int experts, int top_k, int width, int intermediate_size, int64_t tokens,
                              bool batch_invariant, bool is_quantized, int code_bits) {
  const CallShape call{experts, width,        intermediate_size,
                       width,   tokens,       top_k,
                       true,    is_quantized, !batch_invariant && tokens <= kSplitTileRows};
  return choose_strategy({call, tokens, experts, batch_invariant, 132, weight_only::family_for(call, code_bits)});
}

Strategy strategy(int experts, int top_k, int width, int intermediate_size, int64_t tokens, bool batch_invariant,
                  bool fine_scales) {
  CallShape call{experts, width, intermediate_size, width, tokens, top_k, true, true};
  const Family family = w8a8::family_for(call, fine_scales);
  call.splits_k = !batch_invariant && (tokens <= kSplitTileRows || family.splits_many_rows);
  return choose_strategy({call, tokens, experts, batch_invariant, 132, family});
}

Strategy w4a8_strategy(int experts, int top_k, int width, int intermediate_size, int64_t tokens) {
  const CallShape call{experts, width, intermediate_size, width, tokens, top_k, true, true, tokens <= kSplitTileRows};
  return choose_strategy({call, tokens, experts, false, 132, w4a8::family_for(call)});
}

// The strategies of W8A8, W8A16, W4A16 and W4A8.
std::vector<Strategy> masked_strategies(int experts, int width, int intermediate_size, int64_t capacity) {
  const CallShape call{experts, width, intermediate_size, width, experts * capacity, 1, false, true, true};
  std::vector<Strategy> all;
  for (const Family& family : {w8a8::family_for(call, false), weight_only::family_for(call, 8),
                               weight_only::family_for(call, 4), w4a8::family_for(call)})
    all.push_back(choose_strategy({call, capacity, experts, false, 132, family, true}));
  return all;
}

CallShape routed_call(int experts, int top_k, int width, int intermediate_size, int64_t tokens) {
  return {experts, width, intermediate_size, width, tokens, top_k, true, true, true};
}

// In 16-bit values from the start of the workspace's region, for the first of each vector.
py::array_t<int64_t> expert_output_offsets(int rows, int width, int intermediate_size) {
  const w8a8::Workspace space({1, width, intermediate_size, width, rows, 1, true, true, false}, nullptr);
  py::array_t<int64_t> result({rows, ceil_div(width, kLaneValues)});
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; column += kLaneValues) {
      result.mutable_at(row, column / kLaneValues) =
          space.expert_outputs.at(row, column) - space.expert_outputs.at(0, 0);
    }
  }
  return result;
}

int64_t at(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

std::map<std::string, int64_t> regions(const auto& space) {
  return {{"counters", at(space.plan.counters)},
          {"tile_count", at(space.plan.tile_count)},
          {"raster_groups", at(space.plan.raster_groups)},
          {"row_of_pair", at(space.row_of_pair)},
          {"token_of_row", at(space.token_of_row)},
          {"weight_of_row", at(space.weight_of_row)},
          {"most_rows", at(space.most_rows)},
          {"partials", at(space.partials)},
          {"input", at(space.input.data)},
          {"intermediate", at(space.intermediate.data)},
          {"pair_intermediate", at(space.pair_intermediate.data)},
          {"expert_outputs", at(space.expert_outputs.rows.data)},
          {"end", space.bytes()}};
}

std::map<std::string, int64_t> workspace(int experts, int width, int intermediate_size, int64_t tokens, int top_k,
                                         bool splits_k) {
  const w8a8::Workspace space({experts, width, intermediate_size, width, tokens, top_k, true, true, splits_k}, nullptr);
  auto all = regions(space);
  all.insert({{"input_scale", at(space.input.scale)}, {"intermediate_scale", at(space.intermediate.scale)}});
  return all;
}

std::map<std::string, int64_t> weight_only_workspace(int experts, int width, int intermediate_size, int64_t tokens,
                                                     int top_k) {
  return regions(
      weight_only::Workspace({experts, width, intermediate_size, width, tokens, top_k, true, true, true}, nullptr));
}

std::map<std::string, int64_t> w4a8_workspace(int experts, int width, int intermediate_size, int64_t tokens,
                                              int top_k) {
  const w4a8::Workspace space({experts, width, intermediate_size, width, tokens, top_k, true, true, true}, nullptr);
  return {{"sorted_rows", space.sorted_input.rows},
          {"input_bytes", at(space.input.scale) - at(space.input.data)},
          {"end", space.bytes()}};
}

// `routed_bytes` is what `workspace_bytes` tells a caller of `masked_moe`.
template <class Workspace>
std::map<std::string, int64_t> masked_workspace(int experts, int width, int intermediate_size, int64_t capacity) {
  CallShape call = routed_call(experts, 1, width, intermediate_size, experts * capacity);
  const int64_t routed_bytes = Workspace(call, nullptr).bytes();
  call.routes = false;
  const Workspace space(call, nullptr);
  return {{"first_split_rows", space.first_split_rows},
          {"partial_bytes", at(space.input.data) - at(space.partials)},
          {"bytes", space.bytes()},
          {"routed_bytes", routed_bytes}};
}

}  // namespace

PYBIND11_MODULE(native, module) {
  py::class_<MatrixLayout>(module, "MatrixLayout")
      .def(py::init(&MatrixLayout::of))
      .def_readonly("rows", &MatrixLayout::rows)
      .def_readonly("depth", &MatrixLayout::depth)
      .def("bytes", &MatrixLayout::bytes)
      .def("k_blocks", &MatrixLayout::k_blocks)
      .def("row_bytes", &MatrixLayout::row_bytes)
      .def("panel_rows", &MatrixLayout::panel_rows)
      .def("block_offset", &MatrixLayout::block_offset)
      .def("offset", &MatrixLayout::offset)
      .def("offsets", &offsets);
  py::class_<WeightLayout>(module, "WeightLayout")
      .def(py::init<MatrixLayout, bool>())
      .def("tiles", &WeightLayout::tiles)
      .def("panel", &WeightLayout::panel)
      .def("block_offset", &WeightLayout::block_offset);
  py::class_<Work>(module, "Work")
      .def_readonly("gemm", &Work::gemm)
      .def_readonly("expert", &Work::expert)
      .def_readonly("first_row", &Work::first_row)
      .def_readonly("rows", &Work::rows)
      .def_readonly("token_tile", &Work::token_tile)
      .def_readonly("column_tile", &Work::column_tile)
      .def_readonly("k_begin", &Work::k_begin)
      .def_readonly("k_end", &Work::k_end)
      .def_readonly("splits", &Work::splits)
      .def_readonly("split", &Work::split)
      .def_readonly("item", &Work::item)
      .def_readonly("split_rows", &Work::split_rows)
      .def_readonly("prerequisites", &Work::prerequisites)
      .def_readonly("shares_weights", &Work::shares_weights)
      .def_readonly("multicasts", &Work::multicasts)
      .def_readonly("is_spare", &Work::is_spare)
      .def("borrows_stage", &Work::borrows_stage);
  py::class_<Strategy>(module, "Strategy")
      .def_readonly("is_small_batch", &Strategy::is_small_batch)
      .def_readonly("tile_rows", &Strategy::tile_rows)
      .def_readonly("cluster", &Strategy::cluster)
      .def_readonly("leaving_ctas", &Strategy::leaving_ctas)
      .def_readonly("ctas_per_sm", &Strategy::ctas_per_sm)
      .def_readonly("sorts_input", &Strategy::sorts_input);
  bind_schedule<w8a8::Tiling>(module, "schedule");
  bind_schedule<weight_only::Tiling<8>>(module, "weight_only_schedule");
  bind_schedule<weight_only::Tiling<4>>(module, "four_bit_schedule");
  bind_schedule<w4a8::Tiling>(module, "w4a8_schedule");
  module.def("masked_strategies", &masked_strategies);
  module.def("masked_workspace", &masked_workspace<w8a8::Workspace>);
  module.def("weight_only_masked_workspace", &masked_workspace<weight_only::Workspace>);
  module.def("w4a8_masked_workspace", &masked_workspace<w4a8::Workspace>);
  module.def("log2_seats_for", &small_batch::log2_seats_for);
  module.def("fits_small_batch", [](int top_k, int intermediate_size, int64_t tokens) {
    return is_small_batch(routed_call(64, top_k, 2048, intermediate_size, tokens));
  });
  module.def("small_batch_weights",
             [](int experts, int top_k, int width, int intermediate_size, int64_t tokens, int64_t id_limit) {
               return small_batch_weights(routed_call(experts, top_k, width, intermediate_size, tokens), id_limit);
             });
  module.def("weight_only_small_batch_blocks", &weight_only_small_batch_blocks);
  module.def("weight_only_small_batch_sums", &weight_only_small_batch_sums);
  module.def("weight_only_strategy", &weight_only_strategy);
  module.def("weight_only_workspace", &weight_only_workspace);
  module.def("small_batch_blocks", &small_batch_blocks);
  module.def("strategy", &strategy);
  module.def("w4a8_strategy", &w4a8_strategy);
  module.def("w4a8_workspace", &w4a8_workspace);
  module.def("padded_row", &padded_row);
  module.def("expert_output_offsets", &expert_output_offsets);
  module.def("divide", [](uint32_t dividend, uint32_t divisor) {
    return std::pair{dividend / Divisor(divisor), dividend % Divisor(divisor)};
  });
  module.def("max_token_tiles", &max_token_tiles);
  module.def("workspace", &workspace);
  module.attr("SUM_COLUMNS") = weight_only::kSumColumns;
  module.attr("SPLIT_ROWS") = kSplitRows;
  module.attr("MAX_SPLIT_ITEMS") = kMaxSplitItems;
  module.attr("READY_COUNTERS") = kReadyCounters;
  module.attr("MAX_RASTER_TILES") = kMaxRasterTiles;

  dequant::bind_weights(module.def_submodule("dequant"));
  sm80::bind_launch(module.def_submodule("sm80"));
  triton::bind_launch(module.def_submodule("triton"));
  w4a8::bind_w4a8(module.def_submodule("w4a8"));
  bind_dense(module.def_submodule("dense"));
}
