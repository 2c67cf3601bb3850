#include "sm80/layer.cuh"

namespace fp8moe::sm80 {
template void launch_layer_kernel<Fp8>(LayerParams, TileId, const Gpu&, Stream);
}
