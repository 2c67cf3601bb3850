#include "sm90/weight_only/dense/kernel.cuh"

namespace fp8moe::sm90::weight_only {
template void launch_dense_kernel<dequant::Mxfp4Indexed>(DenseParams, int, Stream);
template ClusterRoom query_room<dequant::Mxfp4Indexed>(int);
}  // namespace fp8moe::sm90::weight_only
