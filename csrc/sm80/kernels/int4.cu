#include "sm80/dense/kernel.cuh"
#include "sm80/layer.cuh"

namespace fp8moe::sm80 {
template void launch_layer_kernel<Int4>(LayerParams, TileId, const Gpu&, Stream);
template void launch_dense_kernel<Int4>(const DenseParams&, int, Stream);
}  // namespace fp8moe::sm80
