# shellcheck shell=bash
# PyTorch, the outside reference of the full tests and the benchmarks.

has_torch() {
  "$1" -c 'import safetensors, torch, torchvision' 2>/dev/null
}

# Exports MILLRACE_TORCH_PYTHON, installing PyTorch in the user's cache folder if it must.
find_torch() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/millrace/torch
  if [[ -n ${MILLRACE_TORCH_PYTHON-} ]]; then
    has_torch "$MILLRACE_TORCH_PYTHON" ||
      die "$MILLRACE_TORCH_PYTHON cannot import torch, torchvision and safetensors; install them"
    return
  fi
  if ! has_torch "$folder/bin/python"; then
    has_command micromamba || die "this needs PyTorch. Install micromamba, or set
MILLRACE_TORCH_PYTHON to a Python that has torch, torchvision and safetensors."
    show_and_run micromamba create --yes --prefix "$folder" --override-channels \
      --channel conda-forge 'pytorch-cpu>=2.13' 'torchvision=*=cpu*' safetensors huggingface_hub pip
  fi
  # conda-forge's ONNX Runtime would bring an older PyTorch.
  "$folder/bin/python" -c 'import torch, onnxruntime, onnxscript' 2>/dev/null ||
    show_and_run "$folder/bin/python" -m pip install --quiet onnx onnxruntime onnxscript
  export MILLRACE_TORCH_PYTHON=$folder/bin/python
}
