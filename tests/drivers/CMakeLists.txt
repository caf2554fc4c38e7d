millrace_test(drivers USES support lang vulkan_core)
