#!/usr/bin/env bash
# First contact with a GPU, on a machine with no network. See docs/gpu.md.
#
#   tools/gpu.sh pack     where there is a network: fetches the libraries that may be missing
#   tools/gpu.sh [STAGE]  build, doctor, test, memory, benchmark; by default all, in that order
#
# Each stage is meant to take under ten minutes. They need the installed torch, Transformers, PEFT,
# pyarrow, nanobind, scikit-build-core, CMake, nvcc and pytest, and write only
# to build/gpu and to $OUT.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$PWD/build/gpu
out=${OUT:-$work/results}
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
packed=("nlohmann-json>=3.12" python-calamine "chardet>=7.8" nvidia-ml-py)

install() { "$python" -m pip install --no-index --no-deps --upgrade --target "$work/site" "$@"; }

stage_pack() {
  for version in 3.11 3.12 3.13; do  # the other machine's Python may not be this one
    "$python" -m pip download --no-deps --only-binary :all: --python-version $version --dest wheels "${packed[@]}"
  done
}

stage_build() {
  if compgen -G "wheels/*.whl" >/dev/null; then install --find-links wheels "${packed[@]}"; fi
  install --no-build-isolation --config-settings "build-dir=$work/cmake" .
  "$python" -c "from trimtab.engine import engine, torch
print('built for torch', torch.__version__, 'with' if engine.has_cuda_kernels() else 'without', 'the cuda kernels')"
}

stage_doctor() { "$python" -m trimtab doctor --device "${DEVICE:-cuda}"; }
stage_test() { "$python" -m pytest -p no:cacheprovider -q tests/gpu --device "${DEVICE:-cuda}" -k "not promise"; }
stage_memory() { "$python" -m pytest -p no:cacheprovider -qs tests/gpu --device "${DEVICE:-cuda}" -k promise; }
stage_benchmark() { "$python" benchmarks/against_peft.py --device "${DEVICE:-cuda}"; }

mkdir -p "$out"
stages=("$@")
((${#stages[@]})) || stages=(build doctor test memory benchmark)
failed=()
for stage in "${stages[@]}"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "error: $stage is not a stage; they are pack, build, doctor, test, memory, benchmark" >&2
    exit 2
  fi
  echo "== $stage"
  SECONDS=0
  # One stage's failure should not cost the findings of the others.
  set +e
  (set -e; "stage_$stage") 2>&1 | tee "$out/$stage.log"
  status=${PIPESTATUS[0]}
  set -e
  echo "== $stage: status $status after $SECONDS s"
  ((status == 0)) || failed+=("$stage")
  [[ $status == 0 || $stage != build ]] || break
done
((${#failed[@]} == 0)) || { echo "error: failed: ${failed[*]}" >&2; exit 1; }
