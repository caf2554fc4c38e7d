cmake_minimum_required(VERSION 3.28)
project(millrace VERSION 0.2.0 LANGUAGES C CXX)

option(MILLRACE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT WIN32)
    set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(NOT EMSCRIPTEN)
    include(cmake/Linking.cmake)
endif()
include(cmake/Components.cmake)
if(CMAKE_CROSSCOMPILING)
    include(cmake/CrossLibraries.cmake)
endif()

# Only Highway's headers are used: its library would bring a shared libstdc++ with it.
find_path(HIGHWAY_INCLUDE hwy/highway.h REQUIRED)
add_library(highway INTERFACE IMPORTED)
target_include_directories(highway INTERFACE ${HIGHWAY_INCLUDE})
target_compile_definitions(highway INTERFACE HWY_HEADER_ONLY= HWY_IS_DEBUG_BUILD=0)

# From the bottom up: a component may use only those before it.
if(EMSCRIPTEN)
    set(front_ends capi browser)
else()
    set(front_ends ggml capi server cli)
endif()
foreach(component base quant device lang drivers graph reference kernels/cpu kernels/gpu compiler check formats text
             media models engine grammar chat ${front_ends})
    if(EXISTS ${PROJECT_SOURCE_DIR}/src/${component}/CMakeLists.txt)
        add_subdirectory(src/${component})
    endif()
endforeach()

if(NOT EMSCRIPTEN)
    include(cmake/Install.cmake)
endif()

if(MILLRACE_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
