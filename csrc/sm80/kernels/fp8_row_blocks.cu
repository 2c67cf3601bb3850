#include "sm80/layer.cuh"

namespace fp8moe::sm80 {
template void launch_layer_kernel<Fp8RowBlocks>(LayerParams, TileId, const Gpu&, Stream);
}
