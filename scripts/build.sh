# shellcheck shell=bash
# Configuring and compiling. A build folder that exists keeps its settings.

# configure_in FOLDER [ARGUMENT...]
configure_in() {
  local folder=$1 arguments=("${@:2}") extra
  if [[ ! -f $folder/CMakeCache.txt ]]; then
    if has_command ninja; then
      arguments+=(-G Ninja)
    fi
    if has_command ccache; then
      arguments+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
    fi
  fi
  read -ra extra <<<"${MILLRACE_CMAKE_ARGS-}"
  say "configuring in $folder/"
  cmake -S . -B "$folder" "${arguments[@]}" "${extra[@]}" >&2
}

# configure [with-tests]
configure() {
  if [[ ${1-} == with-tests ]]; then
    configure_in "$BUILD" -DMILLRACE_TESTS=ON
  elif [[ -f $BUILD/CMakeCache.txt ]]; then
    configure_in "$BUILD"
  else
    configure_in "$BUILD" -DMILLRACE_TESTS=OFF
  fi
}

# compile TARGET [FOLDER]
compile() {
  show_and_run cmake --build "${2:-$BUILD}" --parallel "$(job_count)" --target "$1" >&2
}
