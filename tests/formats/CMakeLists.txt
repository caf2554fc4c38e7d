millrace_test(formats USES formats)
