if(NOT TARGET millrace_check)
    return()
endif()
millrace_test(compiler USES support check)
