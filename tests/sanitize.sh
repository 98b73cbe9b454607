#!/usr/bin/env bash
# Builds the native libraries with sanitizers, and runs tests on them: sanitize.sh PYTHON SANITIZERS PYTEST_ARGUMENT...
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(realpath --no-symlinks "$1") sanitizers=$2
shift 2

build=$PWD/build/sanitize-${sanitizers%%,*}
PATH=$PATH:$(dirname "$python")
command -v cmake >/dev/null || "$python" -m pip install --quiet cmake
cmake -S . -B "$build" -DALLOTRACE_SANITIZE="$sanitizers" -DPython_EXECUTABLE="$python" \
  -DCMAKE_CXX_FLAGS="-O1 -D_GLIBCXX_ASSERTIONS" >/dev/null
cmake --build "$build" --parallel "$(nproc)" >/dev/null

# Reports go to files, because the tests capture the output of their processes, and expect some to die.
rm -f "$build"/report.*
options="log_path=$build/report:handle_segv=0:allocator_may_return_null=1"
export ASAN_OPTIONS=$options:detect_leaks=0 UBSAN_OPTIONS=$options:print_stacktrace=1
# pyarrow's handler for fork makes the deadlock detector abort.
export TSAN_OPTIONS=$options:ignore_noninstrumented_modules=1:detect_deadlocks=0

# Python is not built with the sanitizer, whose library must come first, and must find the C++ runtime as it starts.
[ "$sanitizers" = thread ] && runtime=libtsan.so || runtime=libasan.so
preload="$("${CXX:-c++}" -print-file-name=$runtime) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
status=0
_ALLOTRACE_LIBRARIES=$build LD_PRELOAD=$preload "$python" -m pytest -q --capture=sys --fresh-processes "$@" || status=$?
if compgen -G "$build/report.*" >/dev/null; then
  cat "$build"/report.*
  status=1
fi
exit $status
