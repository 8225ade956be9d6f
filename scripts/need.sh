#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing. COMMAND=PACKAGE is satisfied by any
# COMMAND on the path.
set -euo pipefail

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian, so make sure yourself that these are installed: ${*#*=}" >&2
  exit 0
fi

missing=()
for wanted in "$@"; do
  if [[ $wanted == *=* ]] && command -v "${wanted%=*}" >/dev/null; then continue; fi
  package=${wanted#*=}
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
    missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

echo "Installing ${missing[*]}"
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
