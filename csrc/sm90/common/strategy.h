// How a call uses the kernels, from what the host knows of it. bench/strategies.py checks the thresholds.
#pragma once

#include <bit>

#include "common/workspace.h"
#include "sm90/common/layout.h"
#include "sm90/common/schedule.h"
#include "sm90/common/small_batch/schedule.h"

namespace fp8moe::sm90 {

constexpr int64_t kMb = 1 << 20;
constexpr int64_t kFewRows = 96;  // for an expert: its weights then take longer to load than to multiply

// With this intermediate size, gathering a row costs the first GEMM as much time as writing a copy of it takes.
constexpr int kGatherColumns = 1536;

struct Strategy {
  bool is_small_batch;  // two launches of the small-batch kernel, in place of plan, layer and combine
  int tile_rows;        // of the largest token tile
  int cluster;          // 2 where CTAs work in pairs
  int leaving_ctas;     // give their SMs to the combine when the second GEMM begins; none in pairs
  bool discards_rows;   // the combine drops what it has read from L2
  bool prefetches;      // weights, while the plan is being made
  int ctas_per_sm;      // two hide each other's waits, where decoding sets the pace
  bool sorts_input;     // into a copy for each pair, which TMA can load, so that the first GEMM need not gather
};

// What one family's kernels can do for a call, and where each choice pays for them.
struct Family {
  int most_tile_rows;
  bool tiles_are_powers_of_two;  // or else any multiple of kMinTileRows
  bool has_cta_pairs;
  int most_ctas_per_sm;
  bool tiles_expert_outputs;
  bool can_sort_input;
  bool splits_many_rows;  // along K, which every family does for a few
  bool has_small_batch_kernel;
  int64_t small_batch_weights;  // up to this many to read, it is faster than the layer kernel
  // The combine pays beside the layer up to this mean of an expert's rows, and from this many bytes to combine.
  int64_t beside_rows;
  int64_t beside_bytes;
  bool spares_more_for_more_rows;  // of its SMs, for the combine
};

struct Problem {
  CallShape call;
  int64_t expert_rows;  // the most that an expert has if no token repeats an id
  int64_t id_limit;     // experts that the rows are spread over, on all GPUs
  bool batch_invariant;
  int multiprocessors;
  Family family;
  bool is_masked = false;  // `expert_rows` is then only a capacity, and the experts may have far fewer
};

// Rows are tiled if padding their last strip costs less than FP8 saves on the intermediate rows.
constexpr bool fp8_tiles_expert_outputs(const CallShape& call) {
  const int padding = round_up(call.output_width, kTileColumns) - call.output_width;
  return call.routes && 4 * padding <= call.intermediate_size;
}

// Sorted input must fit in what FP8 saves of the scratch that the manual promises, which is that of 16-bit rows.
// `group_bytes` are those of a group of columns in a copy.
constexpr bool fp8_has_room_to_sort(const CallShape& call, int64_t group_bytes) {
  if (!call.routes || call.rows() <= call.experts * kFewRows) return false;
  const auto with_scales = [](int columns) { return ceil_div(columns, kGroup) * int64_t{kGroup + sizeof(float)}; };
  const int64_t copy = ceil_div(call.input_width, kGroup) * group_bytes * (kFewRows + kPaddedRows) / kFewRows;
  const int64_t output_padding = 2 * (round_up(call.output_width, kTileColumns) - call.output_width), indices = 32;
  const int64_t pair_bytes = copy + with_scales(call.intermediate_size) + output_padding + indices;
  const int64_t token_scales = round_up(ceil_div(call.input_width, kGroup), kVectorFloats) * sizeof(float);
  return call.top_k * pair_bytes + token_scales <=
         2 * (int64_t{call.top_k} * call.intermediate_size + call.input_width);
}

constexpr bool is_small_batch(const CallShape& call) {
  using namespace small_batch;
  return call.routes && call.tokens <= kMaxTokens && call.tokens << log2_seats_for(call.top_k) <= kSeats &&
         call.rows() <= most_pairs(call.intermediate_size);
}

// What the small-batch kernel can expect to read. Tokens share experts, but an expert's groups each read it all. Behind
// an expert map it counts for less: how many experts a call reaches varies, which leaves the layer kernel unbalanced.
constexpr double small_batch_weights(const CallShape& call, int64_t id_limit) {
  const double chance = std::min(double(call.top_k) / std::max<int64_t>(id_limit, 1), 1.0);
  double unused = 1;
  for (int token = 0; token < std::min<int64_t>(call.tokens, small_batch::kMaxTokens); ++token) unused *= 1 - chance;
  const double groups = call.experts * std::max(1 - unused, call.tokens * chance / (small_batch::kMembers - 1));
  return groups * (id_limit > call.experts ? 2 : 3) * call.input_width * call.intermediate_size;
}

// What the kernels can do for a problem, whether or not it pays.
constexpr Strategy what_is_possible(const Problem& problem) {
  const CallShape& call = problem.call;
  const Family& family = problem.family;
  // The shorter a tile, the more partial sums there is room for.
  const bool has_few_rows = call.splits_k && problem.expert_rows <= kSplitTileRows;
  const int tile_rows =
      has_few_rows ? (problem.expert_rows <= kMinTileRows ? kMinTileRows : kSplitTileRows) : family.most_tile_rows;
  const bool is_wide = tile_rows >= kWideRows, is_tiled = family.tiles_expert_outputs;
  return {.is_small_batch = family.has_small_batch_kernel && !problem.batch_invariant && is_small_batch(call),
          .tile_rows = tile_rows,
          .cluster = is_wide && family.has_cta_pairs && problem.multiprocessors > 1 ? 2 : 1,
          .leaving_ctas = is_tiled ? problem.multiprocessors / 3 : 0,
          .discards_rows = is_tiled,
          .prefetches = true,
          .ctas_per_sm = family.most_ctas_per_sm,
          .sorts_input = family.can_sort_input && !has_few_rows};
}

constexpr Strategy what_pays(const Problem& problem) {
  const CallShape& call = problem.call;
  const Family& family = problem.family;
  const int64_t mean_rows = call.rows() / std::max<int64_t>(problem.id_limit, 1);
  const int64_t own_rows = call.rows() * call.experts / std::max<int64_t>(problem.id_limit, 1);
  const int64_t expert_output_bytes = 2 * call.output_width * own_rows;
  Strategy strategy = what_is_possible(problem);

  strategy.is_small_batch &= small_batch_weights(call, problem.id_limit) <= family.small_batch_weights;
  // With more rows, many experts would need a second short tile.
  if (mean_rows > kShortRows * 2 / 3) strategy.ctas_per_sm = 1;
  // While the weights' bandwidth is the limit, SMs can be spared. The combine needs them once the expert outputs
  // outgrow L2. With more rows an expert, neither kernel would have enough.
  const bool pays_beside = mean_rows <= family.beside_rows && expert_output_bytes >= family.beside_bytes;
  const bool combines_beside = strategy.leaving_ctas > 0 && strategy.ctas_per_sm == 1 && pays_beside;
  // Pairs pay for experts with more than one tile, which uneven routing gives well below that mean.
  if (combines_beside || mean_rows < kMinTileRows || problem.expert_rows <= kWideRows) strategy.cluster = 1;
  // An eighth of them, and more with more rows to combine for each weight loaded.
  const int64_t spared = problem.multiprocessors * (32 + (family.spares_more_for_more_rows ? mean_rows : 0)) / 256;
  strategy.leaving_ctas = combines_beside ? std::min<int64_t>(strategy.leaving_ctas, spared) : 0;
  strategy.discards_rows &= combines_beside || (expert_output_bytes >= 6 * kMb && expert_output_bytes < 64 * kMb);
  // With more rows than this, quantizing them keeps DRAM busy.
  strategy.prefetches = problem.is_masked || call.rows() <= call.experts * kFewRows;
  // Sorting takes a launch of its own, which is worth 32 MB.
  const int64_t rows_saved = own_rows * call.intermediate_size / kGatherColumns - (own_rows - call.tokens);
  strategy.sorts_input &= mean_rows > kFewRows && rows_saved * call.input_width > 32 * kMb;
  return strategy;
}

// Tests and bench/strategies.py override each field for which `forced` is not -1, as far as the call allows.
constexpr Strategy choose_strategy(const Problem& problem, const ForcedStrategy& forced = {}) {
  Strategy strategy = what_pays(problem);
  const Strategy most = what_is_possible(problem);
  const auto force = [&]<class T>(int64_t value, T Strategy::* field, int64_t least) {
    if (value >= 0) strategy.*field = T(std::clamp<int64_t>(value, least, most.*field));
  };
  force(forced.is_small_batch, &Strategy::is_small_batch, 0);
  force(forced.tile_rows, &Strategy::tile_rows, kMinTileRows);
  force(forced.cluster, &Strategy::cluster, 1);
  force(forced.leaving_ctas, &Strategy::leaving_ctas, 0);
  force(forced.discards_rows, &Strategy::discards_rows, 0);
  force(forced.prefetches, &Strategy::prefetches, 0);
  force(forced.ctas_per_sm, &Strategy::ctas_per_sm, 1);
  force(forced.sorts_input, &Strategy::sorts_input, 0);
  if (strategy.ctas_per_sm == 2) strategy.tile_rows = std::min(strategy.tile_rows, kShortRows);
  strategy.tile_rows = problem.family.tiles_are_powers_of_two ? std::bit_floor(unsigned(strategy.tile_rows))
                                                              : strategy.tile_rows / kMinTileRows * kMinTileRows;
  if (strategy.tile_rows < kWideRows) strategy.cluster = 1;
  if (strategy.cluster == 2) strategy.leaving_ctas = 0;
  return strategy;
}

}  // namespace fp8moe::sm90
