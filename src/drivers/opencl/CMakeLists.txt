find_path(OPENCL_HEADERS CL/cl_ext.h REQUIRED)
millrace_driver(opencl)
target_include_directories(driver_opencl SYSTEM PRIVATE ${OPENCL_HEADERS})
