// The router's GEMM, for batches so small that it is all latency: every load of a warp is in flight at once, and
// nothing passes through shared memory but the sums. The order of a logit's terms does not depend on the tile.
#include "common/convert.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "route/launch.cuh"

namespace fp8moe::route {
namespace {

constexpr int kWarps = 8;
constexpr int kMmaTokens = 16, kMmaExperts = 8;
constexpr int kChunk = 4 * kLaneValues;  // columns that a warp loads at a time, of 8 rows
constexpr int kRound = kLogitParts * kWarps * kChunk;

template <int kTokenMmas_, int kExpertMmas_, int kChunksInFlight_>
struct LogitsTile {
  static constexpr int kTokenMmas = kTokenMmas_, kExpertMmas = kExpertMmas_, kChunksInFlight = kChunksInFlight_;
  static constexpr int kTokens = kTokenMmas * kMmaTokens, kExperts = kExpertMmas * kMmaExperts;

  using Accumulators = float[kTokenMmas][kExpertMmas][4];
};

using Narrow = LogitsTile<1, 1, 8>;
using Wide = LogitsTile<2, 4, 2>;

// Eight consecutive values of a row. An MMA may take K in any order that both of its operands share.
template <class Element>
struct LaneValues {
  uint4 vectors[sizeof(Element) / 2];

  FP8MOE_DEVICE void load(const void* data, int64_t stride, int row, int rows, int column, int width) {
    const auto* source = reinterpret_cast<const uint4*>(static_cast<const Element*>(data) + row * stride + column);
#pragma unroll
    for (uint4& vector : vectors) vector = row < rows && column < width ? *source++ : uint4{};
  }

  FP8MOE_DEVICE uint32_t word(int i) const { return reinterpret_cast<const uint32_t*>(vectors)[i]; }
};

using HalfValues = LaneValues<uint16_t>;

template <Scalar kType>
FP8MOE_DEVICE void multiply(float (&accum)[4], const HalfValues (&x)[2], const HalfValues& weight) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    ptx::mma<kType>(accum, {x[0].word(i), x[1].word(i), x[0].word(i + 1), x[1].word(i + 1)},
                    {weight.word(i), weight.word(i + 1)});
  }
}

// tf32 holds a token's value exactly, and two of them hold 21 bits of a weight.
template <Scalar kType>
FP8MOE_DEVICE void multiply(float (&accum)[4], const HalfValues (&x)[2], const LaneValues<float>& weight) {
  constexpr uint32_t kTf32Bits = 0xffffe000;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 upper = unpack_pair<kType>(x[0].word(i)), lower = unpack_pair<kType>(x[1].word(i));
    const float tokens[] = {upper.x, lower.x, upper.y, lower.y};
    const auto high = [&](int j) { return __uint_as_float(weight.word(2 * i + j) & kTf32Bits); };
    const auto low = [&](int j) { return __uint_as_float(weight.word(2 * i + j)) - high(j); };
    ptx::mma_tf32(accum, tokens, {low(0), low(1)});
    ptx::mma_tf32(accum, tokens, {high(0), high(1)});
  }
}

template <class Tile, Scalar kType, class Element>
FP8MOE_DEVICE void accumulate(const LogitsParams& params, const RouterRows& weight, int first_token, int first_expert,
                              int part, typename Tile::Accumulators& accum) {
  const int lane = threadIdx.x % 32, width = params.x.width;
#pragma unroll 1
  for (int first = (part * kWarps + threadIdx.x / 32) * kChunk; first < width;
       first += Tile::kChunksInFlight * kRound) {
    HalfValues x[Tile::kChunksInFlight][Tile::kTokenMmas][2];
    LaneValues<Element> weights[Tile::kChunksInFlight][Tile::kExpertMmas];
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunksInFlight; ++chunk) {
      const int column = first + chunk * kRound + lane % 4 * kLaneValues;
#pragma unroll
      for (int i = 0; i < Tile::kExpertMmas; ++i)
        weights[chunk][i].load(weight.data, weight.stride, first_expert + 8 * i + lane / 4, weight.rows, column, width);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kTokenMmas; ++i) {
        x[chunk][i / 2][i % 2].load(params.x.data, params.x.stride, first_token + 8 * i + lane / 4, params.tokens,
                                    column, width);
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kChunksInFlight * Tile::kTokenMmas * Tile::kExpertMmas; ++i) {
      const int chunk = i / (Tile::kTokenMmas * Tile::kExpertMmas), m = i / Tile::kExpertMmas % Tile::kTokenMmas,
                n = i % Tile::kExpertMmas;
      multiply<kType>(accum[m][n], x[chunk][m], weights[chunk][n]);
    }
  }
}

// The gate's row has the last tile of experts to itself.
template <class Tile, Scalar kType>
__global__ void __launch_bounds__(32 * kWarps, 1)
    logits_kernel(const __grid_constant__ LogitsParams params, const Divisor expert_tiles) {
  __shared__ float2 warp_sums[kWarps][Tile::kTokens][Tile::kExperts / 2];
  ptx::let_next_kernel_start();
  const int part = blockIdx.x % kLogitParts, tile = blockIdx.x / kLogitParts;
  const int first_token = tile / expert_tiles * Tile::kTokens, first_column = tile % expert_tiles * Tile::kExperts;
  const bool is_gate = first_column >= params.router.rows;
  const RouterRows& weight = is_gate ? params.gate : params.router;
  const int first_expert = is_gate ? 0 : first_column, lane = threadIdx.x % 32;
  const int expert = first_expert + threadIdx.x % Tile::kExperts;
  ptx::wait_for_previous_kernel();
  const bool has_bias = params.bias.data && part == 0 && !is_gate && expert < weight.rows;
  const float bias = has_bias ? load_float(params.bias, expert) : 0.0f;

  typename Tile::Accumulators accum = {};
  weight.type == Scalar::kFp32
      ? accumulate<Tile, kType, float>(params, weight, first_token, first_expert, part, accum)
      : accumulate<Tile, kType, uint16_t>(params, weight, first_token, first_expert, part, accum);
#pragma unroll
  for (int i = 0; i < 2 * Tile::kTokenMmas * Tile::kExpertMmas; ++i) {
    const int rows = i / Tile::kExpertMmas, n = i % Tile::kExpertMmas;
    const float* values = accum[rows / 2][n] + rows % 2 * 2;
    warp_sums[threadIdx.x / 32][8 * rows + lane / 4][4 * n + lane % 4] = {values[0], values[1]};
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < Tile::kTokens * Tile::kExperts; i += 32 * kWarps) {
    const int token = first_token + i / Tile::kExperts;
    float sum = bias;
#pragma unroll
    for (const auto& warp : warp_sums) sum += reinterpret_cast<const float*>(warp)[i];
    const int64_t row = int64_t{part} * params.tokens + token;
    if (token < params.tokens && expert < weight.rows)
      params.logits[row * (params.router.rows + params.gate.rows) + (is_gate ? params.router.rows : expert)] = sum;
  }
}

template <class Tile>
void launch_tile(const LogitsParams& params, int device, Stream stream) {
  const int expert_tiles = ceil_div(params.router.rows, Tile::kExperts) + params.gate.rows;
  const Grid grid{int64_t{kLogitParts} * expert_tiles * ceil_div(params.tokens, Tile::kTokens)};
  const auto kernel =
      params.x.type == Scalar::kBf16 ? logits_kernel<Tile, Scalar::kBf16> : logits_kernel<Tile, Scalar::kFp16>;
  launch_early_if_able<logits_kernel<Narrow, Scalar::kBf16>>(kernel, grid, 32 * kWarps, device, stream, params,
                                                             Divisor(expert_tiles));
}

}  // namespace

void launch_logits(const LogitsParams& params, int device, Stream stream) {
  params.tokens <= Wide::kTokens ? launch_tile<Narrow>(params, device, stream)
                                 : launch_tile<Wide>(params, device, stream);
}

}  // namespace fp8moe::route
