millrace_test(server USES server)
