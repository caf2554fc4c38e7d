millrace_test(graph USES reference drivers_cpu)
