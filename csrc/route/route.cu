// From router logits to each token's experts and their weights. A CTA takes a token: one warp, up to 256 experts.
#include "ptx/grid.cuh"
#include "route/launch.cuh"
#include "route/scorers.cuh"
#include "route/slots.cuh"
#include "route/tile.cuh"
#include "route/top_k.cuh"

namespace fp8moe::route {
namespace {

constexpr int kMostValues = 8;       // of a thread; sorting them costs their square
constexpr float kSumGuard = 1e-20f;  // DeepSeek's, which keeps scores that are all zero from giving NaN

template <class Tile, class Scorer>
FP8MOE_DEVICE Scorer scorer_of_row(const RouteParams& params, const float (&logits)[Tile::kValues],
                                   typename Tile::Shared& shared) {
  if constexpr (std::is_same_v<Scorer, Softmax>) {
    return Softmax::of_row<Tile>(logits, params.bias.data || !params.renormalizes, shared);
  } else {
    return {};
  }
}

// Without a bias the logits themselves are ranked, since their scores may saturate or underflow, and tie.
template <class Tile, class Scorer>
FP8MOE_DEVICE void store_keys(const RouteParams& params, const float (&logits)[Tile::kValues], const Reader<Tile>& bias,
                              Scorer score, typename Tile::Shared& shared) {
  float ranked[Tile::kValues];
  if (params.bias.data) {
    bias.decode(ranked);
#pragma unroll
    for (int i = 0; i < Tile::kValues; ++i) {
      const float biased = sanitized(__fadd_rn(score(logits[i]), ranked[i]));
      ranked[i] = logits[i] == -INFINITY ? -INFINITY : biased;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Tile::kValues; ++i) ranked[i] = logits[i];
  }
#pragma unroll
  for (int i = 0; i < Tile::kValues; ++i) {
    const int expert = threadIdx.x + i * Tile::kThreads;
    shared.logits[expert] = logits[i];
    shared.keys[expert] = key_of(ranked[i]);
  }
  __syncthreads();
}

// For the first warp, in which a lane takes a slot.
template <class Tile, class Scorer>
FP8MOE_DEVICE void write_results(const RouteParams& params, Scorer score, float weight_of_shared,
                                 const typename Tile::Shared& shared) {
  const bool has_slot = threadIdx.x < params.top_k;
  const int expert = has_slot ? shared.chosen[threadIdx.x] : 0;
  const float own_score = score(shared.logits[expert]);
  float weight = has_slot ? own_score : 0.0f;
  if (params.renormalizes) weight = own_score / (warp_sum(weight) + kSumGuard);
  write_slot(params.slots, blockIdx.x, threadIdx.x, params.top_k, expert, weight * params.scale, weight_of_shared);
  if (!has_slot) return;
  const int64_t pair = int64_t{blockIdx.x} * params.top_k + threadIdx.x;
  params.ids[pair] = expert;
  params.weights[pair] = weight * params.scale;
}

// The tile's spare places load as NaN. They are masked experts with the highest ids, and so lose to every real one.
template <class Tile, class Scorer>
__global__ void __launch_bounds__(Tile::kThreads, 16 / Tile::kWarps)
    route_kernel(const __grid_constant__ RouteParams params, const ThreadGroups thread_groups) {
  __shared__ typename Tile::Shared shared;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Reader<Tile> row, bias;
  row.load(params.logits, blockIdx.x * params.token_stride, params.experts);
  if (params.bias.data) bias.load(params.bias, 0, params.experts);
  if (params.part_stride)
    row.add_parts(params.logits, blockIdx.x * params.token_stride, params.part_stride, params.experts);
  const float weight_of_shared = shared_weight(params.slots, blockIdx.x);

  float logits[Tile::kValues];
  row.decode(logits);
#pragma unroll
  for (float& logit : logits) logit = sanitized(logit);
  const Scorer score = scorer_of_row<Tile, Scorer>(params, logits, shared);
  store_keys(params, logits, bias, score, shared);
  if (params.groups.kept < params.groups.count) {
    keep_best_groups<Tile>(shared, params.groups, thread_groups,
                           [&](Key key) { return params.bias.data ? value_of(key) : score(value_of(key)); });
  }
  choose_top_k<Tile>(shared, params.top_k);
  if (threadIdx.x < 32) write_results<Tile>(params, score, weight_of_shared, shared);
}

template <class Scorer, int kExperts = 32>
void launch_smallest_tile(const RouteParams& params, int device, Stream stream) {
  if constexpr (kExperts < kMaxExperts) {
    if (params.experts > kExperts) return launch_smallest_tile<Scorer, 2 * kExperts>(params, device, stream);
  }
  constexpr int kWarps = ceil_div(kExperts, 32 * kMostValues);
  using Chosen = Tile<kExperts / (32 * kWarps), kWarps>;
  launch_early_if_able<route_kernel<Tile<1, 1>, Sigmoid>>(route_kernel<Chosen, Scorer>, {params.tokens},
                                                          Chosen::kThreads, device, stream, params,
                                                          ThreadGroups(params.groups, Chosen::kThreads));
}

}  // namespace

void launch_route(const RouteParams& params, int device, Stream stream) {
  switch (params.scoring) {
    case Scoring::kSoftmax:
      return launch_smallest_tile<Softmax>(params, device, stream);
    case Scoring::kSigmoid:
      return launch_smallest_tile<Sigmoid>(params, device, stream);
    case Scoring::kSqrtSoftplus:
      return launch_smallest_tile<SqrtSoftplus>(params, device, stream);
  }
}

}  // namespace fp8moe::route
