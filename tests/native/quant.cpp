// Exposes the quantizers' arithmetic and walks to ctypes, which compiles in a fraction of pybind11's time.
#include "quant/scaling.h"
#include "quant/walks.h"

using namespace fp8moe::quant;

namespace {

template <class Scaling>
void quantize_pieces(const Scaling& scaling, const Floats* pieces, int count, void* codes, void* scales) {
  for (int i = 0; i < count; ++i) {
    Floats values = pieces[i];
    uint32_t maximum = 0;
    for (float value : values) maximum = std::max(maximum, bits_of(value) & kMagnitudeMask);
    const auto scale = scaling(maximum);
    for (float& value : values) value = multiply(value, scale.inverse);
    static_cast<typename Scaling::Codes::Word*>(codes)[i] = Scaling::Codes::encode(values);
    static_cast<typename Scaling::Stored*>(scales)[i] = scale.stored;
  }
}

template <class Walk, class... Pass>
void count_visits(const Extent& extent, const Walk& walk, int threads, int* visits, Pass... pass) {
  for (uint32_t block = 0; block < walk.blocks.count(); ++block) {
    for (int thread = 0; thread < threads; ++thread) {
      const Patch patch = walk.patch(block, thread, pass...);
      for (int i = 0; i < kPatchPieces; ++i) {
        if (!patch.at(i).is_in(extent)) continue;
        ++visits[patch.matrix * extent.rows * extent.pieces + patch.offset(i, extent.pieces, 1)];
      }
    }
  }
}

}  // namespace

// Each piece is a block of its own.
extern "C" void quantize(Format format, Rounding rounding, float global_scale, const Floats* pieces, int count,
                         void* codes, void* scales) {
  const auto run = [&](const auto& scaling) { quantize_pieces(scaling, pieces, count, codes, scales); };
  if (format == Format::kMxfp8) return run(MxScaling<Fp8>{rounding});
  if (format == Format::kMxfp4) return run(MxScaling<Fp4>{rounding});
  if (format == Format::kNvfp4) return run(Nvfp4Scaling(global_scale));
  run(FloatScaling{rounding});
}

// `visits` is [4 walks, matrices, rows, pieces].
extern "C" void walk(uint32_t matrices, uint32_t rows, uint32_t pieces, int* visits) {
  const Extent extent{matrices, rows, pieces, pieces * kPieceValues};
  const int size = matrices * rows * pieces;
  count_visits(extent, SpanWalk(extent), SpanWalk::kThreads, visits);
  count_visits(extent, SwizzleWalk(extent), SwizzleWalk::kThreads, visits + size);
  count_visits(extent, SquareWalk(extent), SquareWalk::kThreads, visits + 2 * size);
  const RowWalk by_rows(extent);
  for (uint32_t pass = 0; pass < by_rows.passes; ++pass) {
    count_visits(extent, by_rows, by_rows.threads(), visits + 3 * size, pass);
  }
}
