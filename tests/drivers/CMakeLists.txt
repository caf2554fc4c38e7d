millrace_test(drivers USES support)
