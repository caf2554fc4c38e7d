// The Vulkan Memory Allocator is one header; its code is compiled here.
#define VMA_IMPLEMENTATION
#define VMA_VULKAN_VERSION 1002000
#define VMA_DYNAMIC_VULKAN_FUNCTIONS 0
#define VMA_KHR_MAINTENANCE4 0
#define VMA_STATS_STRING_ENABLED 0
#define VMA_DEBUG_DONT_EXCEED_MAX_MEMORY_ALLOCATION_COUNT 1
#include <vk_mem_alloc.h>
