#!/usr/bin/env bash
# Puts Highway's headers in FOLDER/hwy, without root and without installing anything. The pip and
# Cargo builds run it with --if-missing, which does nothing if the compiler already finds them.
# Usage: scripts/fetch-highway.sh [--if-missing] FOLDER
set -euo pipefail

release=1.2.0
sha256=7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343

if [[ ${1:-} == --if-missing ]]; then
  shift
  read -ra compiler <<<"${CXX:-c++}"
  # The oldest version is that of cmake/Highway.cmake.
  "${compiler[@]}" -E -x c++ - >/dev/null 2>&1 <<'END' && exit 0
#include <hwy/highway.h>
#if HWY_MAJOR * 10000 + HWY_MINOR * 100 + HWY_PATCH < 10003
#error
#endif
END
fi
mkdir -p "${1:?Usage: $0 [--if-missing] FOLDER}"
folder=$(cd "$1" && pwd)
[[ ! -f $folder/hwy/highway.h ]] || exit 0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Linux has the first program, and macOS the second.
sha256_of() { sha256sum "$1" || shasum -a 256 "$1"; }

from_release() {
  curl --fail --silent --show-error --location --connect-timeout 10 --max-time 60 -o release.tgz \
    "https://github.com/google/highway/archive/refs/tags/$release.tar.gz" &&
    [[ $(sha256_of release.tgz) == "$sha256 "* ]] &&
    tar -xf release.tgz && mv "highway-$release/hwy" "$folder/"
}

# For a machine that reaches only its distribution's mirror. The system's package lists may be stale
# or absent, and updating them takes root, so apt gets lists of its own.
from_apt() {
  mkdir -p lists/partial
  cat >apt.conf <<END
Dir::State::Lists "$work/lists";
Dir::Cache "$work";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
  apt-get --config-file apt.conf -qq update &&
    apt-get --config-file apt.conf -qq download libhwy-dev &&
    dpkg-deb --extract libhwy-dev_*.deb package && mv package/usr/include/hwy "$folder/"
}

if ! { from_release || from_apt; } >log 2>&1; then
  echo "Could not fetch Highway $release from its home site, nor libhwy-dev through apt:" >&2
  cat log >&2
  exit 1
fi
