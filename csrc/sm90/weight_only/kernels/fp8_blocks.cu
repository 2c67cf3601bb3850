#include "sm90/weight_only/dense.cuh"
#include "sm90/weight_only/layer.cuh"

namespace fp8moe::sm90::weight_only {
template void launch_layer_kernel<sm80::Fp8Blocks>(LayerParams, int, Stream);
template void launch_dense_kernel<sm80::Fp8Blocks>(DenseParams, int, Stream);
}  // namespace fp8moe::sm90::weight_only
