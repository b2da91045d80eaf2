# shellcheck shell=bash
# Builds for the benchmarks in bench/, then runs them.

# bench [--micro] [FLAG...]
bench() {
  local argument micro='' simulated='' flags=() program=millrace_main device_bench=device_bench
  for argument in "$@"; do
    case $argument in
      --micro) micro=1 ;;
      --simulated)
        has_cuda_toolkit || die "the simulated GPU needs the CUDA toolkit; put nvcc on PATH"
        simulated=$argument program=millrace_simgpu_main device_bench=device_bench_simgpu
        ;;
      *) flags+=("$argument") ;;
    esac
  done

  if [[ -n $micro ]]; then
    require_packages build tests
    configure with-tests
    compile "$device_bench"
    show_and_run "$BUILD/bench/$device_bench" --benchmark_counters_tabular=true "${flags[@]}"
    return
  fi

  if [[ ! " $* " =~ \ (--list|--help|-h)\  ]]; then
    require_packages build tests data bench
    find_torch
  fi
  configure with-tests
  compile "$program"
  compile "$device_bench"
  python3 -B bench/compare/compare.py --programs "$BUILD" ${simulated:+"$simulated"} "${flags[@]}"
}
