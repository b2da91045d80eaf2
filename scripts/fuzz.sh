# shellcheck shell=bash
# Fuzzing the parsers under AddressSanitizer and UndefinedBehaviorSanitizer.

readonly FUZZ_BUILD=build-fuzz

# fuzz [SECONDS]: each folder of seeds names a parser. What a run learns is kept for the next.
fuzz() {
  local seconds=${1-30} seeds parser failed=()
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "'$seconds' is not a number of seconds; give 1 or more"
  require_packages build tests fuzz
  configure_in "$FUZZ_BUILD" -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=Debug \
    "-DCMAKE_CXX_FLAGS=-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all" \
    -DCMAKE_CXX_FLAGS_DEBUG=-g1 -DMILLRACE_CUDA=OFF -DMILLRACE_MPI=OFF
  compile fuzzer "$FUZZ_BUILD"
  for seeds in tests/fuzz/corpus/*/; do
    parser=$(basename "$seeds")
    mkdir -p "$FUZZ_BUILD/corpus/$parser" "$FUZZ_BUILD/findings/$parser"
    MILLRACE_FUZZ_PARSER=$parser show_and_run "$FUZZ_BUILD/tests/fuzz/fuzzer" \
      -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=512 -dict=tests/fuzz/words.dict \
      -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix="$FUZZ_BUILD/findings/$parser/" \
      "$FUZZ_BUILD/corpus/$parser" "$seeds" || failed+=("$parser")
  done
  if ((${#failed[@]} > 0)); then
    die "inputs in $FUZZ_BUILD/findings/ break ${failed[*]}. Move them to tests/fuzz/corpus/ and fix that."
  fi
  say "nothing was found"
}
