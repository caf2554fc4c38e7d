if(NOT TARGET millrace_check)
    return()
endif()
millrace_test(check USES support check)
