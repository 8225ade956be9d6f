#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing, or on macOS their Homebrew formulas.
# COMMAND=PACKAGE is satisfied by any COMMAND on the path. macOS has bash 3.2, so this keeps to that.
set -euo pipefail

# Prints nothing for what Apple's command line tools have, or a Mac does not need.
formula_of() {
  case $1 in
    make | gcc | g++ | clang | git | ca-certificates | libdnnl-dev) ;;
    ninja-build) echo ninja ;;
    libhwy-dev) echo highway ;;
    libgtest-dev | libgmock-dev) echo googletest ;;
    libomp-dev) echo libomp ;;
    clang-tidy) echo llvm ;;
    python3-venv | python3-dev) echo python ;;
    cargo | rustc | rustfmt | rust-clippy) echo rust ;;
    *) echo "$1" ;;
  esac
}

if [[ $(uname) == Darwin ]] && command -v brew >/dev/null; then
  name_of() { formula_of "$1"; }
  is_installed() { brew list --versions "$1" >/dev/null; }
  install() { brew install --quiet "$@"; }
elif command -v dpkg-query >/dev/null; then
  name_of() { echo "$1"; }
  is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
  as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }
  install() {
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "$@" >/dev/null
  }
else
  echo "There is neither apt nor Homebrew, so make sure that these are installed: ${*#*=}" >&2
  exit 0
fi

missing=()
for wanted in "$@"; do
  if [[ $wanted == *=* ]] && command -v "${wanted%=*}" >/dev/null; then continue; fi
  name=$(name_of "${wanted#*=}")
  [[ -z $name || " ${missing[*]-} " == *" $name "* ]] || is_installed "$name" || missing+=("$name")
done
[[ -n ${missing[*]-} ]] || exit 0

echo "Installing ${missing[*]}"
install "${missing[@]}"
