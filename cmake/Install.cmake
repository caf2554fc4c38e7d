# The program finds its driver modules in ../lib/millrace, so the folders' names are fixed.
if(TARGET millrace)
    install(TARGETS millrace DESTINATION bin)
endif()
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/millrace DESTINATION lib USE_SOURCE_PERMISSIONS OPTIONAL)
install(FILES deploy/nginx.conf DESTINATION share/millrace)
install(FILES LICENSE README.md DESTINATION share/doc/millrace OPTIONAL)
