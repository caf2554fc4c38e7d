millrace_test(compiler USES support check)
