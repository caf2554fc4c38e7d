if(EMSCRIPTEN)
    millrace_component(capi USES chat)
    target_include_directories(millrace_capi PUBLIC ${PROJECT_SOURCE_DIR}/include)
    target_compile_definitions(millrace_capi PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")
    return()
endif()
include(CMakePackageConfigHelpers)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(include_root ${PROJECT_BINARY_DIR}/components/capi)
file(MAKE_DIRECTORY ${include_root})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/capi SYMBOLIC)

add_library(millrace_library SHARED ${sources})
add_library(millrace::millrace ALIAS millrace_library)
# The soname changes only if a compiled program would break.
set_target_properties(millrace_library PROPERTIES OUTPUT_NAME millrace EXPORT_NAME millrace
    VERSION ${PROJECT_VERSION} SOVERSION 1)
target_include_directories(millrace_library
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
    PRIVATE ${include_root})
target_link_libraries(millrace_library PRIVATE millrace_chat)
# A linker with a sysroot of its own does not follow the library's run path to what that needs.
find_package(CURL REQUIRED)
cmake_path(GET CURL_LIBRARIES PARENT_PATH dependencies)
target_link_options(millrace_library INTERFACE "$<BUILD_INTERFACE:LINKER:-rpath-link,${dependencies}>")
target_compile_definitions(millrace_library PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")

write_basic_package_version_file(millrace-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(millrace.pc.in millrace.pc @ONLY)
install(TARGETS millrace_library EXPORT millrace RUNTIME DESTINATION bin LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(EXPORT millrace FILE millrace-config.cmake NAMESPACE millrace:: DESTINATION lib/cmake/millrace)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/millrace-config-version.cmake DESTINATION lib/cmake/millrace)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/millrace.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/millrace DESTINATION include)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION share/doc/millrace)
