file(GLOB emscripten $ENV{MILLRACE_TOOLCHAIN}/web/lib/emscripten-*)
include(${emscripten}/cmake/Modules/Platform/Emscripten.cmake)
set(MILLRACE_SOURCES $ENV{MILLRACE_TOOLCHAIN}/sources)

# Libraries that are only headers are found in the host's prefix.
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE BOTH)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE BOTH)
# With addresses of 64 bits, sizes past 4 GiB are counted as on every other system.
set(CMAKE_C_FLAGS_INIT "-sMEMORY64 -fwasm-exceptions -msimd128")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -fexperimental-library")
