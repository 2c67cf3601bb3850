# The set-up that scripts/demo, scripts/test and .ci/run share. They source this file.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The tests that need one of these skip without it.
peers=(
  torchao==0.18.0            # MXFP8 and the swizzle are compared with it, byte for byte
  transformers==5.17.0       # the oldest that load_model supports
  accelerate==1.15.0         # for transformers' own FP8 loading
  scipy                      # for its Inkling
  compressed-tensors==0.21.0 # writes checkpoints for the tests to load
  matplotlib                 # draws the plots
)

# find_python [NEED...]: find or set up a Python that also has each NEED, and leave its path in $python.
find_python() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "fp8moe: needs Python 3.10 or later as python3 on PATH." >&2
    exit 1
  fi
  python=$(python3 scripts/environment.py "$@")
  export PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
}

build_kernels() {
  # Each arch takes minutes, so build for this machine's GPUs. With none, or with the variable empty, all are built.
  TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST-native} "$python" setup.py --quiet build_ext --inplace
}

set_up() {
  find_python "$@"
  build_kernels
}
