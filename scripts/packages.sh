# shellcheck shell=bash
# The system packages that each job needs, by their Debian and Ubuntu names.

has_cuda_toolkit() {
  has_command nvcc || [[ -x ${CUDAToolkit_ROOT:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc ]]
}

# PACKAGE=COMMAND means that the command will do, wherever it came from.
packages_of() {
  case $1 in
    build)
      echo "g++=${CXX:-g++}" cmake=cmake ninja-build=ninja libcli11-dev libfmt-dev \
        libgraphicsmagick1-dev libjpeg-dev libonnx-dev libprotobuf-dev \
        libopenblas-dev libopenmpi-dev nlohmann-json3-dev openmpi-bin zlib1g-dev
      ;;
    tests)
      echo git=git iproute2 libbenchmark-dev libdlpack-dev libgmock-dev libgtest-dev libpng-dev \
        python3=python3
      if has_cuda_toolkit; then
        echo libboost-context-dev
      fi
      ;;
    browser) echo chromium chromium-driver python3-selenium ;;
    package) echo dpkg-dev file=file ;;
    bench) echo libtcmalloc-minimal4 ;; # One of the allocators that PyTorch gets to try.
    fuzz) echo clang=clang++ libclang-rt-dev ;;
    data) echo dataset-fashion-mnist ;;
    lint) echo clang-format=clang-format clang-tidy=clang-tidy shellcheck=shellcheck python3-venv ;;
  esac
}

is_installed() {
  if [[ $1 == *=* ]]; then
    has_command "${1#*=}"
  else
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
  fi
}

apt_get() {
  local as_root=()
  if ((EUID != 0)); then
    as_root=(sudo)
  fi
  DEBIAN_FRONTEND=noninteractive "${as_root[@]}" apt-get -q -o DPkg::Lock::Timeout=120 "$@" >&2
}

install_packages() {
  local install=(install --yes --no-install-recommends "$@")
  ((EUID == 0)) || has_command sudo || return 1
  say "installing $*"
  # A fresh machine has no package lists, and old ones name files that are gone.
  if apt-get --simulate "${install[@]}" &>/dev/null && apt_get "${install[@]}"; then
    return
  fi
  apt_get update || true # One broken source need not matter.
  apt_get "${install[@]}"
}

# require_packages GROUP...
require_packages() {
  local group entry missing=()
  for group in "$@"; do
    for entry in $(packages_of "$group"); do
      is_installed "$entry" || missing+=("${entry%%=*}")
    done
  done
  if ((${#missing[@]} == 0)); then
    return
  fi
  if [[ -n ${MILLRACE_NO_INSTALL-} ]] || ! has_command apt-get; then
    say "not installing; this needs your system's equivalents of: ${missing[*]}"
  elif ! install_packages "${missing[@]}"; then
    die "packages are missing and could not be installed. As root, run
  apt-get update && apt-get install ${missing[*]}
or set MILLRACE_NO_INSTALL=1 if you have them from elsewhere."
  fi
}
