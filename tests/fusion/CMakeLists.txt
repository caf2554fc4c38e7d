millrace_test(fusion USES support check)
