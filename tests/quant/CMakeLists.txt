millrace_test(quant USES quant)
