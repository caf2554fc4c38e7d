millrace_component(quant HOT USES base LINKS highway)
# These let selects on floats, and the sums marked `omp simd`, vectorise. No OpenMP runtime is linked.
target_compile_options(millrace_quant PRIVATE -fopenmp-simd -fno-trapping-math -fno-math-errno)
# Under sanitizers they cannot, which is worth no warning.
target_compile_options(millrace_quant PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
# With no contraction, the bytes do not depend on the instruction set.
set_property(SOURCE search.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)
