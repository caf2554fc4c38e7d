find_library(SPIRV_TOOLS SPIRV-Tools-shared REQUIRED)
millrace_test(spirv USES support check LINKS ${SPIRV_TOOLS})
