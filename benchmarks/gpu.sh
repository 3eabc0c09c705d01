#!/usr/bin/env bash
# Runs the GPU benchmarks with a ten-minute timeout: the parity tests, profiled training steps and
# inference of `large` with each attention implementation, and a short training run. It needs no
# network access or installation: missing dependencies are installed from the wheels in .whl/.
# Usage: benchmarks/gpu.sh [OUTPUT_DIRECTORY] [REGEX]
set -uo pipefail
cd "$(dirname "$0")/.."
output_directory=${1:-runs/gpu}
row_pattern=${2:-^(errors|(step|inference|training) large)}
mkdir -p "$output_directory"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

if compgen -G '.whl/*.whl' > /dev/null; then
    site_directory=$(mktemp -d)
    python3 -m pip install --quiet --no-index --no-deps --target "$site_directory" .whl/*.whl || exit
    PYTHONPATH+=:$site_directory
fi

timeout $((595 - SECONDS)) python3 -m benchmarks --only "$row_pattern" --jobs "$(nproc)" \
    --json "$output_directory/benchmarks.json"
