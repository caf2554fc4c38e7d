add_subdirectory(core)
find_path(VMA_HEADERS vk_mem_alloc.h PATH_SUFFIXES vma REQUIRED)
millrace_driver(vulkan LINKS millrace_vulkan_core)
target_include_directories(driver_vulkan SYSTEM PRIVATE ${VMA_HEADERS})
