millrace_test(check USES support check)
# Compiling the kernels takes minutes. OpenCL shares none with the others, so it runs beside them.
add_test(NAME check_opencl COMMAND test_check --gtest_filter=*/opencl)
set_tests_properties(check PROPERTIES ENVIRONMENT GTEST_FILTER=-*/opencl COST 2)
set_tests_properties(check_opencl PROPERTIES COST 1)
