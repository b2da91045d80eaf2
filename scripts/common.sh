# shellcheck shell=bash
# What the parts of ./run share. They run in the repository's root.

# shellcheck disable=SC2034 # The other parts use them.
readonly BUILD=build PACKAGE_BUILD=build-package FASHION_MNIST=/usr/share/datasets/fashion-mnist

say() {
  printf '==> %s\n' "$*" >&2
}

die() {
  printf 'run: %s\n' "$*" >&2
  exit 1
}

has_command() {
  command -v "$1" >/dev/null
}

show_and_run() {
  say "$*"
  "$@"
}

# One job for each core, but no more than have 1.5 GiB each. A container may allow less of both
# than the machine has.
job_count() {
  if [[ -n ${MILLRACE_JOBS-} ]]; then
    echo "$MILLRACE_JOBS"
    return
  fi
  local cores bytes quota period limit jobs
  cores=$(nproc)
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  if read -r quota period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $quota != max ]]; then
    quota=$(((quota + period - 1) / period))
    cores=$((quota < cores ? quota : cores))
  fi
  if read -r limit 2>/dev/null </sys/fs/cgroup/memory.max && [[ $limit != max ]]; then
    bytes=$((limit < bytes ? limit : bytes))
  fi
  jobs=$((bytes / (1536 << 20)))
  jobs=$((jobs < cores ? jobs : cores))
  echo $((jobs > 0 ? jobs : 1))
}
