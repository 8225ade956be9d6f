#!/usr/bin/env bash
# Builds chain_test.c as C and as C++, and runs it. The arguments are the prefixes at which logitkit
# and llama.cpp are installed.
set -euo pipefail
ours=$(cd "$1" && pwd)
theirs=$(cd "$2" && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

for compiler in "${CC:-cc} -std=c11" "${CXX:-c++} -std=c++17 -x c++"; do
  $compiler "$(dirname "$0")/chain_test.c" -x none -o "$folder/test" -Wall -Wextra -Werror \
    -fsanitize=address,undefined -fno-sanitize-recover=all -I"$ours/include" -isystem "$theirs/include" \
    -L"$ours/lib" -llogitkit -L"$theirs/lib" -lllama -lggml-base -lm \
    -Wl,-rpath,"$ours/lib" -Wl,-rpath,"$theirs/lib"
  "$folder/test" "$folder/letters.gguf"
done
