# All that builds and packages Millrace, and a Vulkan driver that needs no GPU.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=15.3
  - cmake=4.4.2
  - ninja=1.13
  - ccache=4.14
  - libvulkan-headers=1.4.341
  - libvulkan-loader=1.4.341
  - shaderc=2026.3
  - vulkan-memory-allocator=3.3
  - mesa-lavapipe=26.2
  - vulkan-validation-layers=1.4.341
  - wgpu-native=27.0.4.0
  - webgpu-headers=0.0.0.2024.11.12.bac5208
  - patchelf=0.19
  - opencl-headers=2025.06.13
  - fmt=12.2
  - libhwy=1.4
  - cli11=2.7
  - nlohmann_json=3.12
  - cpp-httplib=0.43
  - pcre2=10.47
  - libutf8proc=2.11
  - libcurl=8.21.0[build=hcf29cc6_1]  # later builds bring libpsl, and 33 MB of ICU, into the package
  - libedit=3.1
  - gtest=1.18
