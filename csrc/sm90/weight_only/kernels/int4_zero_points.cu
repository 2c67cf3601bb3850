#include "sm90/weight_only/dense/kernel.cuh"
#include "sm90/weight_only/layer.cuh"

namespace fp8moe::sm90::weight_only {
template void launch_layer_kernel<dequant::Int4ZeroPoints>(LayerParams, int, Stream);
template void launch_dense_kernel<dequant::Int4ZeroPoints>(DenseParams, int, Stream);
template ClusterRoom query_room<dequant::Int4ZeroPoints>(int);
}  // namespace fp8moe::sm90::weight_only
