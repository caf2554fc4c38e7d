# shellcheck shell=bash disable=SC2154
# `./dev sanitize` and `./dev fuzz`. Each kind of instrumentation has a build folder of its own.

address_flags="-fsanitize=address,undefined -fno-sanitize-recover=all"

# configure_with_clang FOLDER FLAGS CMAKE-ARGS...
configure_with_clang() {
    need_environment lint
    export PATH=$PATH:$toolchain/lint/bin UBSAN_OPTIONS=print_stacktrace=1
    CC=$toolchain/lint/bin/clang CXX=$toolchain/lint/bin/clang++ configure "$1" \
        "-DCMAKE_CXX_FLAGS=$2 -gline-tables-only -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS" "${@:3}"
}

sanitize() {
    local kind=${1:-address} flags
    case $kind in
    address) flags=$address_flags ;;
    thread) flags=-fsanitize=thread ;;
    *) die "the sanitizers are address and thread, not $kind" ;;
    esac
    prepare_pytest
    configure_with_clang "build-$kind" "$flags" "-DMILLRACE_GGML_PREFIX=$toolchain/peer"
    local folder=$root/build-$kind status=0
    if [[ ${2:-} == pytest ]]; then compile "build-$kind"; else compile "build-$kind" all tests; fi
    # Reports go to files, so that one from a server, or from a command that is meant to fail, is not missed.
    local reports
    reports=$(mktemp -d "$folder/reports.XXXX")
    export ASAN_OPTIONS=log_path=$reports/report:allocator_may_return_null=1
    export LSAN_OPTIONS=suppressions=$root/tests/leaks.supp:print_suppressions=0
    export TSAN_OPTIONS=log_path=$reports/report:suppressions=$root/tests/races.supp:ignore_noninstrumented_modules=1
    export MILLRACE_SANITIZER=$kind MILLRACE_PROGRAM=$folder/bin/millrace
    cd "$root" || exit
    if [[ ${2:-} == pytest ]]; then
        pytest "${@:3}" || status=1
    else
        ctest --test-dir "$folder" -j"$jobs" --output-on-failure --no-tests=error --timeout 3600 "${@:2}" || status=1
        # These two build and run programs of their own.
        (($# > 1)) || pytest -n "$jobs" --dist loadfile --ignore=tests/e2e/test_{package,ggml}.py || status=1
    fi
    rmdir "$reports" 2>/dev/null && return $status
    head -n 60 "$reports"/* >&2
    die "the sanitizer found faults; its reports are in $reports"
}

# run_fuzzer SECONDS NAME
run_fuzzer() {
    local source=$root/tests/fuzz/$2 folder=$root/build-fuzz/fuzz/$2 options=()
    mkdir -p "$folder/corpus"
    [[ ! -d $root/tests/fuzz/seeds/$2 ]] || cp -r "$root/tests/fuzz/seeds/$2/." "$folder/corpus"
    [[ ! -f ${source}_seeds.py ]] ||
        PYTHONPATH=$root/bench "$toolchain/test/bin/python" "${source}_seeds.py" "$folder/corpus" >/dev/null
    [[ ! -f $source.dict ]] || options+=("-dict=$source.dict")
    say "fuzzing $2 for $1 s"
    if ! "$root/build-fuzz/bin/fuzz_$2" -seed=1 -max_total_time="$1" -timeout=25 -artifact_prefix="$folder/" \
        "${options[@]}" "$folder/corpus" &>"$folder/log"; then
        tail -n 80 "$folder/log" >&2
        die "fuzzing $2 found a fault; the input and the whole log are in $folder"
    fi
    say "$2: $(tail -n 1 "$folder/log")"
}

fuzz() {
    local seconds=${1:-600} names=("${@:2}") name
    [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "./dev fuzz takes a number of seconds first, not $seconds"
    ((${#names[@]})) || mapfile -t names < <(basename -s .cpp "$root"/tests/fuzz/*.cpp)
    need_environment test
    configure_with_clang build-fuzz "$address_flags -fsanitize=fuzzer-no-link" -DMILLRACE_FUZZERS=ON
    compile build-fuzz "${names[@]/#/fuzz_}"
    local running=() process status=0
    for name in "${names[@]}"; do
        if ((${#running[@]} == jobs)); then
            wait "${running[0]}" || status=1
            running=("${running[@]:1}")
        fi
        run_fuzzer "$seconds" "$name" &
        running+=($!)
    done
    for process in "${running[@]}"; do wait "$process" || status=1; done
    return $status
}
