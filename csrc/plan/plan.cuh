// A call's first kernel. A few blocks turn routing, or row counts, into token tiles, and the rest do the back end's
// side job meanwhile.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "common/raster_groups.h"
#include "common/reduce.cuh"
#include "common/routing.cuh"
#include "ptx/grid.cuh"

namespace fp8moe {

constexpr int kPlanThreads = 512;
constexpr int kThreadExperts = kMaxExperts / kPlanThreads;

// A thread looks after experts kThreadExperts * threadIdx.x and following.
using PerExpert = int[kThreadExperts];

FP8MOE_DEVICE int own_expert(int i) { return kThreadExperts * threadIdx.x + i; }

// Replaces each value by the sum of those before it, and returns the total.
template <class T>
FP8MOE_DEVICE T scan_experts(T (&values)[kThreadExperts]) {
  using Scan = cub::BlockScan<T, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  T total;
  Scan(storage).ExclusiveSum(values, values, total);
  __syncthreads();
  return total;
}

FP8MOE_DEVICE void write_most_rows(const PerExpert& rows, int* most_rows) {
  int most = 0;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) most = max(most, rows[i]);
  most = block_maximum(most);
  if (threadIdx.x == 0) *most_rows = most;
}

FP8MOE_DEVICE void write_plan(const Plan& plan, const PerExpert& first_row, const PerExpert& rows) {
  if (plan.most_rows) write_most_rows(rows, plan.most_rows);
  PerExpert first_tile;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) first_tile[i] = ceil_div(rows[i], plan.tile_rows);
  const int tiles = scan_experts(first_tile);
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    if (rows[i] > 0)
      write_raster_groups({own_expert(i), first_row[i], rows[i], first_tile[i]}, plan.tile_rows, plan.raster_groups);
  }
  if (threadIdx.x == 0) *plan.tile_count = tiles;
  for (int i = threadIdx.x; i < plan.counter_count; i += kPlanThreads) plan.counters[i] = 0;
}

// Block 0 plans, and any others write the bias table.
struct CountPlanner {
  CountParams params;

  FP8MOE_HOST_DEVICE int table_floats() const { return round_up(params.bias.width, kBiasTableMultiple); }

  FP8MOE_HOST_DEVICE int blocks() const { return 1 + ceil_div(table_floats(), kPlanThreads); }

  FP8MOE_DEVICE int count_of(int expert) const { return params.counts ? max(params.counts[expert], 0) : params.rows; }

  FP8MOE_DEVICE void run() const {
    if (blockIdx.x > 0) {
      const int column = (blockIdx.x - 1) * kPlanThreads + threadIdx.x;
      if (column < table_floats()) params.bias_table[column] = load_bias(params.bias, column);
      return;
    }
    PerExpert first_row, rows;
    int64_t start[kThreadExperts];
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      start[i] = rows[i] = own_expert(i) < params.experts ? count_of(own_expert(i)) : 0;
    }
    scan_experts(start);
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      first_row[i] = min(params.capacity ? int64_t{own_expert(i)} * params.capacity : start[i], int64_t{params.rows});
      rows[i] = min(rows[i], params.capacity ? params.capacity : params.rows - first_row[i]);
    }
    write_plan(params.plan, first_row, rows);
  }
};

// `row` is -1 for a pair without an expert.
FP8MOE_DEVICE void write_pair(const SortParams& params, uint32_t pair, int row) {
  if (pair < params.routing.pairs) params.row_of_pair[pair] = row;
  if (row < 0) return;
  params.token_of_row[row] = pair / params.top_k;
  if (params.weight_of_row) params.weight_of_row[row] = load_float(params.weights, pair);
}

// A stable counting sort. Every block counts all the ids itself, so none waits for another. Block 0 then writes the
// plan, and each of the others places its own chunk of the pairs.
template <class Id>
struct SortPlanner {
  static constexpr int kMaxChunks = 64;
  static constexpr int kLoadsInFlight = 16;

  SortParams params;

  FP8MOE_HOST_DEVICE uint32_t chunk_pairs() const {
    return round_up(ceil_div(params.routing.pairs, kMaxChunks), kPlanThreads);
  }

  FP8MOE_HOST_DEVICE int blocks() const { return 1 + ceil_div(params.routing.pairs, chunk_pairs()); }

  FP8MOE_DEVICE Id load_id(uint32_t pair) const {
    return pair < params.routing.pairs ? static_cast<const Id*>(params.routing.ids.data)[pair] : -1;
  }

  FP8MOE_DEVICE void count(uint32_t chunk_begin, int* before_chunk, int* from_chunk_on) const {
    for (uint32_t first = threadIdx.x; first < params.routing.pairs; first += kLoadsInFlight * kPlanThreads) {
      Id ids[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) ids[i] = load_id(first + i * kPlanThreads);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i % 4 == 1 && first + i * kPlanThreads >= params.routing.pairs) break;
        const int expert = local_expert(params.routing, ids[i]);
        if (expert >= 0) atomicAdd((first + i * kPlanThreads < chunk_begin ? before_chunk : from_chunk_on) + expert, 1);
      }
    }
  }

  // Warps take turns at the cursors, which keeps the sort stable.
  FP8MOE_DEVICE void place(uint32_t first_pair, int* cursor, const int* padding) const {
    const uint32_t pair = first_pair + threadIdx.x;
    const int lane = threadIdx.x % 32, expert = local_expert(params.routing, load_id(pair));
    const uint32_t alike = __match_any_sync(~0u, expert);
    const int rank = __popc(alike & ((1u << lane) - 1));
    const int turns = ceil_div(min(params.routing.pairs - first_pair, kPlanThreads), 32);
    int row = 0;
    for (int turn = 0; turn < turns; ++turn) {
      if (turn == threadIdx.x / 32 && expert >= 0 && rank == 0) {
        row = cursor[expert];
        cursor[expert] = row + __popc(alike);
      }
      __syncthreads();
    }
    row = __shfl_sync(~0u, row, __ffs(alike) - 1) + rank;
    write_pair(params, pair, expert >= 0 ? row : -1);
    if (params.padded_row_of_pair && pair < params.routing.pairs)
      params.padded_row_of_pair[pair] = expert >= 0 ? row + padding[expert] : -1;
  }

  FP8MOE_DEVICE void run() const {
    __shared__ int cursor[kMaxExperts], remaining[kMaxExperts];
    const uint32_t chunk_begin = max(int(blockIdx.x) - 1, 0) * chunk_pairs();
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) cursor[own_expert(i)] = remaining[own_expert(i)] = 0;
    __syncthreads();
    count(chunk_begin, cursor, remaining);
    __syncthreads();

    PerExpert first_row, rows;
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) first_row[i] = rows[i] = cursor[own_expert(i)] + remaining[own_expert(i)];
    scan_experts(first_row);
    if (blockIdx.x == 0) return write_plan(params.plan, first_row, rows);

    int* const padding = remaining;
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      cursor[own_expert(i)] += first_row[i];
      padding[own_expert(i)] = padded_row(own_expert(i), first_row[i]) - first_row[i];
    }
    __syncthreads();
    const uint32_t chunk_end = min(chunk_begin + chunk_pairs(), uint32_t(params.routing.pairs));
    for (uint32_t first = chunk_begin; first < chunk_end; first += kPlanThreads) place(first, cursor, padding);
  }
};

// The same plan from one warp, for a batch with a lane for each pair. It waits for memory once, and for no other warp.
struct WarpPlanner {
  static constexpr int kMaxPairs = 32;

  SortParams params;

  FP8MOE_HOST_DEVICE int blocks() const { return 1; }

  FP8MOE_DEVICE void run() const {
    const Plan& plan = params.plan;
    const int pair = threadIdx.x, pairs = params.routing.pairs;
    if (pair >= kMaxPairs) {
      for (int i = pair - kMaxPairs; i < plan.counter_count; i += kPlanThreads - kMaxPairs) plan.counters[i] = 0;
      return;
    }
    const int expert = pair < pairs ? expert_of_pair(params.routing, pair) : -1;
    const uint32_t alike = __match_any_sync(~0u, expert);
    const int rank = __popc(alike & ((1u << pair) - 1)), rows = expert >= 0 ? __popc(alike) : 0;
    // Here the experts come in the order of their first pairs. Rows are in the low half of a count, and tiles above.
    const int own = rank == 0 ? ceil_div(rows, plan.tile_rows) << 16 | rows : 0;
    int through = own;
#pragma unroll
    for (int distance = 1; distance < kMaxPairs; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, through, distance);
      if (pair >= distance) through += earlier;
    }
    const int before = __shfl_sync(~0u, through - own, __ffs(alike) - 1), first_row = before & 0xffff;
    const int most_rows = __reduce_max_sync(~0u, rows);
    if (pair == kMaxPairs - 1) *plan.tile_count = through >> 16;
    if (pair == 0 && plan.most_rows) *plan.most_rows = most_rows;
    write_pair(params, pair, expert >= 0 ? first_row + rank : -1);
    if (own) write_raster_groups({expert, first_row, rows, before >> 16}, plan.tile_rows, plan.raster_groups);
  }
};

template <Overlap kOverlap, class Planner, class SideJob>
__global__ void __launch_bounds__(kPlanThreads, 2)
    plan_kernel(const __grid_constant__ Planner planner, const __grid_constant__ SideJob side_job,
                const int planning_blocks) {
  if constexpr (kOverlap != Overlap::kNone) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();  // only now, because the GEMM kernel reads the routing before its own wait
  }
  if (blockIdx.x < planning_blocks) {
    planner.run();
  } else {
    side_job.run(blockIdx.x - planning_blocks);
  }
}

template <Overlap kOverlap, class Planner, class SideJob>
void launch_plan_kernel(const Planner& planner, const SideJob& side_job, Stream stream) {
  launch<kOverlap>(plan_kernel<kOverlap, Planner, SideJob>, {planner.blocks() + side_job.blocks()}, kPlanThreads, 0,
                   stream, planner, side_job, planner.blocks());
}

template <Overlap kOverlap, class SideJob>
void launch_sort_planner(const SortParams& sort, const SideJob& side_job, Stream stream) {
  if (sort.routing.ids.type == Scalar::kInt32)
    return launch_plan_kernel<kOverlap>(SortPlanner<int>{sort}, side_job, stream);
  launch_plan_kernel<kOverlap>(SortPlanner<int64_t>{sort}, side_job, stream);
}

template <Overlap kOverlap, class SideJob>
void launch_planner(const SortParams& sort, const SideJob& side_job, Stream stream) {
  if (sort.routing.pairs > WarpPlanner::kMaxPairs || sort.padded_row_of_pair)
    return launch_sort_planner<kOverlap>(sort, side_job, stream);
  launch_plan_kernel<kOverlap>(WarpPlanner{sort}, side_job, stream);
}

template <Overlap kOverlap, class SideJob>
void launch_planner(const CountParams& count, const SideJob& side_job, Stream stream) {
  launch_plan_kernel<kOverlap>(CountPlanner{count}, side_job, stream);
}

}  // namespace fp8moe
