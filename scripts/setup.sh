# The set-up that scripts/demo, scripts/test and .ci/run share. They source this file.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# set_up [NEED...]: find or set up a Python that also has each NEED, leave its path in $python, and build in place.
set_up() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "fp8moe: needs Python 3.10 or later as python3 on PATH." >&2
    exit 1
  fi
  python=$(python3 scripts/environment.py "$@")
  export PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
  "$python" setup.py --quiet build_ext --inplace
}
