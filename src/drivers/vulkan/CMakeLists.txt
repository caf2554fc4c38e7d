add_subdirectory(core)
millrace_driver(vulkan LINKS millrace_vulkan_core)
