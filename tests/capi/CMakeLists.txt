millrace_test(capi USES library formats)
