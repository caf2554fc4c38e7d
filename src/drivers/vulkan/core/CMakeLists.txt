# What the Vulkan and Kompute drivers share: finding and opening devices, and compiling kernels.
find_package(VulkanLoader REQUIRED)
find_library(SHADERC NAMES shaderc_shared shaderc REQUIRED)
find_path(VULKAN_HEADERS vulkan/vulkan.h REQUIRED)
millrace_room(vulkan_core USES device LINKS Vulkan::Loader ${SHADERC})
target_include_directories(millrace_vulkan_core SYSTEM PUBLIC ${VULKAN_HEADERS})
