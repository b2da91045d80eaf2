#!/usr/bin/env bash
# rehearse_pack.sh BUILD: packs the simulated programs, and runs the pack elsewhere on one GPU.
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")/../../scripts/gpu_check
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -B "$scripts/pack.py" --programs "$1" --output "$scratch/a pack" --simulated
cd "$scratch"
SIMGPU_DEVICES=1 LD_DEBUG=libs LD_DEBUG_OUTPUT=$scratch/loader "a pack/gpu-check" ||
  { cat gpu-check.md && false; }

grep 'Nothing here is a GPU measurement' gpu-check.md
grep -q -- '--devices cuda:0,cuda:0' gpu-check.md
for library in openblas jpeg GraphicsMagick; do
  grep -q "calling init: .*/packed-libraries/lib$library" loader.*
done
