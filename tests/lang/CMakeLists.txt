millrace_test(lang USES lang)
