if(TARGET millrace_ggml)
    millrace_test(ggml USES support ggml LINKS ggml_cpu)
endif()
