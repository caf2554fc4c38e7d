# The loaders of Vulkan and OpenCL put this between the drivers and the system's, to inject faults.
set(layer_folder ${PROJECT_BINARY_DIR}/lib/tests)
add_library(fault_layers SHARED EXCLUDE_FROM_ALL layers/opencl.cpp layers/vulkan.cpp)
target_include_directories(fault_layers SYSTEM PUBLIC ${OPENCL_HEADERS} ${VULKAN_HEADERS})
# The loaders look for names of their own, which the usual options would hide.
set_target_properties(fault_layers PROPERTIES
    LINK_OPTIONS "" CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${layer_folder})
configure_file(layers/vulkan.json ${layer_folder}/vulkan.json COPYONLY)

millrace_test(drivers USES support lang vulkan_core LINKS fault_layers)
set_target_properties(test_drivers PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
