# shellcheck shell=bash disable=SC2154
# Builds for other systems, each in build-TARGET/. See docs/development/ports.md.

debian_sources=$toolchain/sources

has_debian_source() { [[ -d $debian_sources/$1 ]]; }

# It asks the mirrors that the machine is set to use, but keeps lists of its own, and so needs no root.
install_debian_source() {
    command -v apt-get >/dev/null || die "this target takes $1 from Debian's source package, which needs apt-get"
    say "unpacking Debian's source package $1 in $debian_sources/$1"
    local apt=$debian_sources/apt partial=$debian_sources/$1.partial
    rm -rf "$partial"
    mkdir -p "$apt/lists/partial" "$partial/source"
    # shellcheck disable=SC2016  # apt's own variables
    apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Component: main' |
        grep -E '/(debian|ubuntu)[a-z-]*/ ' | sort -u >"$apt/sources.list"
    local options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o "APT::Sandbox::User=$(id -un)")
    { apt-get "${options[@]}" update && (cd "$partial" && apt-get "${options[@]}" source --download-only "$1"); } ||
        die "cannot download Debian's source package $1"
    # This applies Debian's fixes too.
    rmdir "$partial/source"
    dpkg-source --no-check --extract "$partial"/*.dsc "$partial/source" >/dev/null ||
        die "cannot unpack $1; install dpkg-dev"
    mv "$partial/source" "$debian_sources/$1"
    rm -r "$partial"
}

# build_port TARGET [NINJA-TARGET...]
build_port() {
    [[ -f $root/cmake/targets/$1.cmake ]] ||
        die "there is no target '$1'; there are linux-aarch64, windows-x86_64, web and python"
    need_environment "$1"
    [[ $1 == web ]] || need_environment "$1-libraries"
    # What conda-forge lacks for each.
    local -A sources=([linux-aarch64]=libexif [windows-x86_64]="libexif utf8proc" [web]="pcre2 utf8proc")
    local name
    for name in ${sources[$1]}; do once has_debian_source install_debian_source "$name"; done
    export MILLRACE_TOOLCHAIN=$toolchain
    configure "build-$1" --toolchain "$root/cmake/targets/$1.cmake" -DMILLRACE_TESTS=OFF
    compile "build-$1" "${@:2}"
}

test_ports() {
    build_port linux-aarch64
    build_port windows-x86_64
    build_port web
    cd "$root" || return
    run_pytest -n "$jobs" --dist loadfile -m 'ports and not exhaustive' "$@" tests/e2e/test_{arm,web,windows}.py
}
