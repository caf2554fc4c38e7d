# The system's GPU drivers are loaded into our process and need the system's libstdc++, which may be older or newer
# than ours. So ours is linked statically, and nothing but our C entry points is exported. libgcc stays shared: one
# unwinder must carry exceptions from the driver modules to the program.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)

# Sanitizers replace operator new and are reached through exported symbols, so they get the usual linking.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    # GoogleTest's library passes streams to and from the shared libstdc++, so test programs must use that one too.
    set(shipped $<OR:$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,millrace>>)
    add_link_options("$<${shipped}:-static-libstdc++;LINKER:--version-script=${exports};LINKER:--gc-sections>")
    add_link_options(LINKER:--as-needed)
endif()
