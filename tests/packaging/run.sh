#!/usr/bin/env bash
# Installs each package outside the checkout and runs a cross-entropy from it.
# Usage: tests/packaging/run.sh BUILD_DIR, after BUILD_DIR has been built.
#
# The library is compiled once more, for the wheel. add_subdirectory and the crate's own build use
# the same sources and flags, so with ccache they cost little. Without it they are skipped.
set -euo pipefail

build=$(realpath "${1:?Usage: $0 BUILD_DIR}")
source "$(dirname "$0")/steps.sh"
unset PYTHONPATH LD_LIBRARY_PATH LOGITKIT_LIB_DIR CCACHE_BASEDIR
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CARGO_TARGET_DIR=$work/target
# Python's build would pick g++ and CMake c++, which ccache takes for two compilers.
export CXX=${CXX:-g++}
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

# Builds and runs the project $1, in a new folder $2, with the options that follow.
cmake_project() {
  quietly cmake -S "$here/$1" -B "$2" -DCMAKE_BUILD_TYPE=Release "${@:3}"
  quietly cmake --build "$2"
  prints_the_loss "$2/loss"
}

# Runs the crate's example as a program of its own, which depends on the crate in folder $1.
rust_project() {
  mkdir -p rust-user/src
  cp "$1/examples/cross_entropy.rs" rust-user/src/main.rs
  printf '[package]\nname = "user"\nedition = "2021"\n[dependencies]\nlogitkit.path = "%s"\n' "$1" \
    >rust-user/Cargo.toml
  prints_the_loss cargo run --offline --manifest-path rust-user/Cargo.toml
}

step "cmake --install, then moved"
quietly cmake --install "$build" --prefix "$work/installed"
mv installed prefix
lib=$(dirname "$(find "$work/prefix" -name liblogitkit.a)")
needs_only_the_system "$lib/liblogitkit.so"

step "the shared library exports what the headers declare, and nothing else"
nm --dynamic --defined-only --demangle "$lib/liblogitkit.so" | cut -d' ' -f3- >symbols
diff <(grep '^lk_' symbols | sort) \
  <(grep -o '\blk_[a-z_]*(' prefix/include/logitkit/c_api.h | tr -d '(' | sort -u) ||
  fail "c_api.h and the library differ as above"
cat prefix/include/logitkit/*.h | tr '\n' ' ' |
  grep -oP 'class LOGITKIT_API \K\w+|LOGITKIT_API [^(;{]*?\K\w+(?=\()' >declared
if sed -E 's/^(typeinfo( name)?|vtable) for //; s/^logitkit::(detail::)?(\w+).*/\2/' symbols |
  grep -vxFf declared; then
  fail "the symbols above are not public"
fi

step "a C program, through pkg-config"
export PKG_CONFIG_PATH=$lib/pkgconfig
c11=(cc -std=c11 -pedantic-errors -Wall -Wextra -Werror "$here/loss.c")
read -ra shared < <(pkg-config --cflags --libs logitkit)
read -ra static < <(pkg-config --cflags --libs --static logitkit)
quietly "${c11[@]}" -o c-shared "${shared[@]}" -lm
LD_LIBRARY_PATH=$lib prints_the_loss ./c-shared
quietly "${c11[@]}" -o c-static "${static[@]/#-llogitkit/-l:liblogitkit.a}"
prints_the_loss ./c-static

step "CMake projects, through find_package"
cmake_project cmake found -DCMAKE_PREFIX_PATH="$work/prefix"
cmake_project c_only found-by-c -DCMAKE_PREFIX_PATH="$work/prefix"

step "the crate, on the installed library"
LOGITKIT_LIB_DIR=$lib rust_project "$root/rust"

step "an sdist, and from it a wheel, with the installed Highway hidden"
python3 -m venv tools
quietly tools/bin/pip install build
quietly tools/bin/python -m build --sdist --outdir dist "$root"
mkdir source
tar -xf dist/*.tar.gz -C source --strip-components=1
# A broken header hides it from the compiler, and a toolchain file from CMake.
mkdir -p hidden/hwy
echo '#error' >hidden/hwy/highway.h
sed -n 's/^LOGITKIT_HIGHWAY_INCLUDE_DIR:PATH=\(.*\)/set(CMAKE_IGNORE_PATH \1)/p' \
  "$build/CMakeCache.txt" >hidden/toolchain.cmake
export CPLUS_INCLUDE_PATH=$work/hidden CMAKE_TOOLCHAIN_FILE=$work/hidden/toolchain.cmake
if cmake -S source -B refused >log 2>&1 || ! grep -q fetch-highway.sh log; then
  fail "CMake alone should stop and say how to get Highway, but printed: $(cat log)"
fi
CMAKE_ARGS=-DLOGITKIT_CUDA=OFF \
  quietly tools/bin/python -m build --wheel --outdir dist -Cbuild-dir="$work/wheel-build" source
highway=$(sed -n 's/^LOGITKIT_HIGHWAY_INCLUDE_DIR:PATH=//p' wheel-build/CMakeCache.txt)
[[ $highway == "$work"/source/* ]] || fail "the wheel did not fetch Highway: it used $highway"
quietly tools/bin/python -m zipfile --extract dist/*.whl unpacked
if grep '^Requires-Dist: nanobind' unpacked/*.dist-info/METADATA; then
  fail "only a wheel for the stable ABI may depend on nanobind-backend"
fi
"$here/wheel.sh" dist/*.whl python3

if command -v ccache >/dev/null; then
  export CMAKE_INCLUDE_PATH=$highway
  step "a CMake project, through add_subdirectory"
  cmake_project cmake embedded -DSOURCE_TREE="$work/source" -DLOGITKIT_CUDA=OFF
  step "the crate, building the library itself"
  # It fetches a copy of its own too, but compiles with the wheel's, which ccache has seen.
  rust_project "$work/source/rust"
  quietly ls target/debug/build/logitkit-*/out/highway/hwy/highway.h
  step "the crate for candle, added to that program with one line"
  quietly cargo add --manifest-path rust-user/Cargo.toml candle-core@0.11 candle-nn@0.11
  quietly cargo add --manifest-path rust-user/Cargo.toml --path source/rust/logitkit-candle
  cp source/rust/logitkit-candle/examples/train.rs rust-user/src/main.rs
  quietly cargo run --manifest-path rust-user/Cargo.toml
else
  step "SKIPPED without ccache: add_subdirectory, and the crates' own build of the library"
fi
step "all passed"
