# Only Highway's headers are used: its library would bring a shared libstdc++ with it.
find_path(HIGHWAY_INCLUDE hwy/highway.h REQUIRED)
millrace_room(kernels_cpu USES graph)
target_include_directories(millrace_kernels_cpu SYSTEM PRIVATE ${HIGHWAY_INCLUDE})
# With no contraction, a row's bits do not depend on which kernel of a product it met.
set_source_files_properties(simd/simd.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")
set_source_files_properties(packing.cpp PROPERTIES COMPILE_OPTIONS -O2)
