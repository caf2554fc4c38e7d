# The component that assembles the registry. Whatever uses it also has the modules built.
set(include_root ${PROJECT_BINARY_DIR}/components/drivers)
file(MAKE_DIRECTORY ${include_root}/drivers)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/drivers.h ${include_root}/drivers/drivers.h SYMBOLIC)
add_library(millrace_drivers STATIC)
target_include_directories(millrace_drivers PUBLIC ${include_root})
target_link_libraries(millrace_drivers PUBLIC millrace_device)

if(EMSCRIPTEN)
    add_subdirectory(cpu)
    add_subdirectory(webgpu/core)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/mpi ${include_root}/drivers/mpi SYMBOLIC)
    file(GLOB sources CONFIGURE_DEPENDS web/*.cpp)
    target_sources(millrace_drivers PRIVATE ${sources})
    target_link_libraries(millrace_drivers PUBLIC millrace_drivers_cpu PRIVATE millrace_webgpu_core)
    return()
endif()
target_sources(millrace_drivers PRIVATE drivers.cpp)

# millrace_driver(NAME [LINKS library...])
# Makes the target driver_NAME, the module lib/millrace/driver-NAME.so or .dll, of the sources in the current folder. They
# include each other as "drivers/NAME/...", and one of them holds MILLRACE_DRIVER.
function(millrace_driver name)
    cmake_parse_arguments(ARG "" "" "LINKS" ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    set(include_root ${PROJECT_BINARY_DIR}/components/driver_${name})
    file(MAKE_DIRECTORY ${include_root}/drivers)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/drivers/${name} SYMBOLIC)
    add_library(driver_${name} MODULE ${sources})
    set_target_properties(driver_${name} PROPERTIES
        PREFIX "" OUTPUT_NAME driver-${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/millrace)
    target_include_directories(driver_${name} PRIVATE ${include_root})
    target_link_libraries(driver_${name} PRIVATE millrace_device ${ARG_LINKS})
    add_dependencies(millrace_drivers driver_${name})
endfunction()

set(MILLRACE_MODULES vulkan opencl kompute webgpu CACHE STRING "The GPU back ends to build, in order of preference")
foreach(driver cpu mpi ${MILLRACE_MODULES})
    add_subdirectory(${driver})
endforeach()
list(JOIN MILLRACE_MODULES [[","]] names)
target_compile_definitions(millrace_drivers PRIVATE MILLRACE_MODULES="${names}")

# These two are no modules: they are linked in, and need no library until they are used.
target_link_libraries(millrace_drivers PUBLIC millrace_drivers_cpu millrace_drivers_mpi)
