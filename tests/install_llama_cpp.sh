#!/bin/sh
# Installs conda-forge's llama.cpp into a folder, for the tests of GGUF files: LLAMA_CPP names it.
set -eu

folder=${1:?usage: install_llama_cpp.sh FOLDER}
if [ -x "$folder/bin/llama-server" ]; then
  exit 0
fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is absent, so llama.cpp is not installed and the tests that run it are skipped" >&2
  exit 0
fi
micromamba create --quiet --yes --prefix "$(realpath -m "$folder")" --override-channels \
  --channel conda-forge 'llama.cpp=9222=cpu*'
