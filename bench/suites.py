"""What bench/compare.py times: for each format of weights, which layers, and who runs against whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8moe.benchmark.contenders import Contender, Fp8moe
from fp8moe.benchmark.workload import Weights
from shapes import LAYERS, MAIN_LAYERS, Layer


@dataclass(frozen=True)
class Ours:
    name: str
    backend: str = "auto"
    weight_only: bool | None = None

    def load(self, weights: Weights, tokens: Sequence[int]) -> Contender:
        return Fp8moe(weights, backend=self.backend, weight_only=self.weight_only)


@dataclass(frozen=True)
class Peer:
    name: str
    moe_backend: str

    def load(self, weights: Weights, tokens: Sequence[int]) -> Contender:
        from fp8moe.benchmark.vllm_contender import Vllm

        return Vllm(weights, backend=self.moe_backend, quantized=True)


@dataclass(frozen=True)
class HummingPeer:
    name: str
    fp8_activations: bool

    def load(self, weights: Weights, tokens: Sequence[int]) -> Contender:
        from fp8moe.benchmark.vllm_contender import Humming

        return Humming(weights, fp8_activations=self.fp8_activations, tokens=tokens)


Entrant = Ours | Peer | HummingPeer


class Suite(NamedTuple):
    format: str
    against: dict[Ours, tuple[Peer | HummingPeer, ...]]
    layers: Sequence[Layer] = MAIN_LAYERS

    @property
    def entrants(self) -> list[Entrant]:
        return [*self.against, *dict.fromkeys(peer for peers in self.against.values() for peer in peers)]


DEFAULT = Ours("fp8moe")
WEIGHT_ONLY = Ours("fp8moe weight-only", weight_only=True)
WITH_FP8 = Ours("fp8moe FP8", weight_only=False)
ON_SM80 = Ours("fp8moe sm80", backend="sm80")
ON_TRITON = Ours("fp8moe triton", backend="triton")

TRITON = Peer("Triton", "triton")
DEEP_GEMM = Peer("DeepGEMM", "deep_gemm")
CUTLASS = Peer("CUTLASS", "cutlass")
MARLIN = Peer("Marlin", "marlin")
HUMMING_A16 = HummingPeer("Humming A16", fp8_activations=False)
HUMMING_A8 = HummingPeer("Humming A8", fp8_activations=True)

_WHOLE_BLOCKS = [layer for layer in MAIN_LAYERS if layer.shape.intermediate % 128 == 0]
_MXFP4_MODELS = [LAYERS[name] for name in ("gpt-oss-20b", "dsv4-flash-tp4", "dsv3-ep8")]
_INT4_MODELS = [LAYERS[name] for name in ("kimi-k2-tp8", "dsv3-ep8", "qwen3-30b")]

# A back end that is forced meets the peer that is built as it is: Marlin uses mma.sync, as sm80 does.
SUITES = (
    Suite("fp8_block", {DEFAULT: (TRITON, DEEP_GEMM, MARLIN, HUMMING_A8), ON_TRITON: (TRITON,)}, _WHOLE_BLOCKS),
    Suite("fp8_channel", {DEFAULT: (TRITON, CUTLASS, MARLIN, HUMMING_A8)}),
    Suite("mxfp8", {DEFAULT: (MARLIN, HUMMING_A16, HUMMING_A8)}),
    Suite("fp8_tensor", {WEIGHT_ONLY: (MARLIN, HUMMING_A16), ON_SM80: (MARLIN,)}),
    Suite("nvfp4", {WEIGHT_ONLY: (MARLIN, HUMMING_A16), ON_SM80: (MARLIN,)}),
    Suite("mxfp4", {WITH_FP8: (MARLIN, HUMMING_A16, HUMMING_A8), WEIGHT_ONLY: (MARLIN, HUMMING_A16)}, _MXFP4_MODELS),
    Suite("int4", {WEIGHT_ONLY: (MARLIN, HUMMING_A16), ON_SM80: (MARLIN,)}, _INT4_MODELS),
)
