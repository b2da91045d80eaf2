# shellcheck shell=bash
# The linters. Their settings are .clang-format, .clang-tidy, ruff.toml and mypy.ini.

# sources EXTENSION...: the project's files, each followed by a zero byte.
sources() {
  local extension
  for extension in "$@"; do
    find . -mindepth 1 \( -path './build*' -o -name '.*' -o -type d -exec test -f {}/pyvenv.cfg \; \) \
      -prune -o -type f -name "*.$extension" -print0
  done
}

lint_python() {
  local tools=$BUILD/lint-tools files
  if ! cmp -s scripts/lint-requirements.txt "$tools/installed.txt"; then
    say "installing ruff and mypy in $tools/"
    python3 -m venv --clear "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check -r scripts/lint-requirements.txt
    cp scripts/lint-requirements.txt "$tools/installed.txt"
  fi
  mapfile -d '' files < <(sources py)
  say "ruff and mypy"
  "$tools/bin/ruff" check --no-cache "${files[@]}"
  "$tools/bin/ruff" format --no-cache --diff --quiet "${files[@]}"
  printf '%s\0' "${files[@]}" | grep -zv '^./tests/' |
    xargs -0 "$tools/bin/mypy" --cache-dir "$tools/mypy-cache"
}

# lint_units PATTERN
lint_units() {
  say "clang-tidy"
  python3 scripts/tidy.py --build "$BUILD" --jobs "$(job_count)" -- "$1"
}

lint_everything() {
  say "clang-format"
  sources cpp hpp cu cuh | xargs -0 clang-format --dry-run --Werror
  say "shellcheck"
  sources sh | xargs -0 shellcheck --external-sources run .ci/run
  lint_python
  lint_units ""
}
