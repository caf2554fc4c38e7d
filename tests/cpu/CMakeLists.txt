millrace_test(cpu USES check kernels_cpu drivers_cpu)
