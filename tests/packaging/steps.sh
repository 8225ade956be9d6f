# shellcheck shell=bash
# The steps that these scripts share. Sourcing this moves into a temporary folder, $work.
here=$(realpath "$(dirname "$0")")
root=$(realpath "$here/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

step() { echo "== $1 (at $SECONDS s)"; }
fail() { echo "$0: $1" >&2; exit 1; }
quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log"; fail "failed: $*"; }; }

prints_the_loss() {
  quietly "$@"
  grep -Eq '^loss +1\.12823' "$work/log" || fail "$* printed: $(cat "$work/log")"
}

# A user's machine may lack Highway, CUDA and the matmul libraries.
needs_only_the_system() {
  local needed
  needed=$(readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
  if grep -Ev '^(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux)' <<<"$needed"; then
    fail "$1 needs the libraries above"
  fi
}

# nvcc records each piece of machine code's options beside it.
carry_every_architecture() {
  local architecture missing
  for architecture in 75 80 90 100 120; do
    missing=$(grep -La -e "-arch sm_$architecture " "$@" || true)
    [[ -z $missing ]] || fail "no machine code for sm_$architecture in: $missing"
  done
}
