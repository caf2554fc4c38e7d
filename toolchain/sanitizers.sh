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
    local kind=${1:-address}
    case $kind in
    address) configure_with_clang build-address "$address_flags" ;;
    thread) configure_with_clang build-thread -fsanitize=thread ;;
    *) die "the sanitizers are address and thread, not $kind" ;;
    esac
    prepare_tests
    compile "build-$kind" all tests
    export LSAN_OPTIONS=suppressions=$root/tests/leaks.supp:print_suppressions=0
    export TSAN_OPTIONS=suppressions=$root/tests/races.supp:ignore_noninstrumented_modules=1
    ctest --test-dir "$root/build-$kind" -j"$jobs" --output-on-failure --no-tests=error "${@:2}"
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
