// Exposes the weight-only kernels' codes, block layout and decoders. Plain functions of few signatures keep pybind11
// quick to compile.
#pragma once

#include <pybind11/pybind11.h>

#include "dequant/decoders.h"

namespace fp8moe::dequant {

template <class Codes>
void bind_codes(pybind11::module_ module) {
  using Layout = BlockCodes<Codes>;
  module.attr("BITS") = Codes::kBits;
  module.attr("VECTOR_ROWS") = Codes::kVectorRows;
  module.attr("ROW_WORDS") = Layout::kRowWords;
  module.def("encode", &encode<Codes>);
  module.def("bfloat16_pair", &Codes::pair);
  if constexpr (!std::is_same_v<Codes, Uint4>) module.def("float16_pair", &fp16_pair<Codes>);
  module.def("column", &Layout::column);
  module.def("offset", +[](int row, int word) { return Layout::offset(packed_row(row, 0), word); });
}

template <class Decoder>
void bind_decoder(pybind11::module_ parent, const char* name, DecoderId id) {
  pybind11::module_ module = parent.def_submodule(name);
  bind_codes<typename Decoder::Codes>(module.def_submodule("codes"));
  module.attr("ID") = int(id);
  module.attr("IS_FOUND_BY_ID") = with_decoder(id, []<class Found>(Found) { return std::is_same_v<Found, Decoder>; });
  module.attr("BLOCK_BYTES") = block_bytes(id);
  module.attr("RECORD_BYTES") = record_bytes(id);
  module.attr("bfloat16_gain") = Decoder::gain_exponent(Scalar::kBf16);
  module.attr("float16_gain") = Decoder::gain_exponent(Scalar::kFp16);
  module.def("bfloat16_factors", &Decoder::template factors<Scalar::kBf16>);
  module.def("float16_factors", &Decoder::template factors<Scalar::kFp16>);
  module.def("group_offset", &Decoder::group_offset);
  if constexpr (kHasRecords<Decoder>) {
    module.attr("OCTAVES") = Decoder::kOctaves;
  } else {
    module.attr("SCALE_SIZE") = sizeof(typename Decoder::Scale);
    module.attr("SCALE_STEPS") = Decoder::kScaleSteps;
    module.def("scale_offset", +[](int row, int step) { return Decoder::scale_offset(packed_row(row, 0), step); });
  }
  if constexpr (requires { &Decoder::store; }) module.def("store", &Decoder::store);
}

inline void bind_weights(pybind11::module_ module) {
  bind_decoder<Fp8>(module, "fp8", DecoderId::kFp8);
  bind_decoder<Fp8Blocks>(module, "fp8_blocks", DecoderId::kFp8Blocks);
  bind_decoder<Fp8RowBlocks>(module, "fp8_row_blocks", DecoderId::kFp8RowBlocks);
  bind_decoder<Mxfp8>(module, "mxfp8", DecoderId::kMxfp8);
  bind_decoder<Nvfp4>(module, "nvfp4", DecoderId::kNvfp4);
  bind_decoder<Mxfp4>(module, "mxfp4", DecoderId::kMxfp4);
  bind_decoder<Mxfp4Indexed>(module, "mxfp4_indexed", DecoderId::kMxfp4Indexed);
  bind_decoder<Int4>(module, "int4", DecoderId::kInt4);
  bind_decoder<Int4ZeroPoints>(module, "int4_zero_points", DecoderId::kInt4ZeroPoints);
  module.attr("SLAB_ROWS") = kSlabRows;
  module.attr("CHUNK") = kChunk;
  module.def("packed_row", [](int row, int gate_rows) {
    const PackedRow place = packed_row(row, gate_rows);
    return pybind11::make_tuple(place.slab, place.group, place.member);
  });
}

}  // namespace fp8moe::dequant
