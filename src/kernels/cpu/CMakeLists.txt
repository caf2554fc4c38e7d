millrace_component(kernels_cpu USES graph LINKS highway)
# With no contraction, a row's bits do not depend on which kernel of a product it met.
set_property(SOURCE simd/simd.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    set_property(SOURCE simd/simd.cpp packing.cpp APPEND PROPERTY COMPILE_OPTIONS "${MILLRACE_O2}")
endif()
