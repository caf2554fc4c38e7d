millrace_test(check USES support check)
