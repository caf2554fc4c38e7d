#include "drivers/vulkan/core/adapter.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "drivers/vulkan/core/describe.h"

namespace millrace::vulkan {
namespace {

constexpr uint32_t our_version = VK_API_VERSION_1_3;

bool lists(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
    return std::ranges::any_of(extensions, [&](const auto& extension) { return extension.extensionName == name; });
}

VkBool32 report(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/, VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*user*/) {
    notice("Vulkan validation: ", data->pMessage);
    return VK_FALSE;
}

// A family without graphics leaves the desktop responsive beside long kernels.
void choose_queue(Adapter& adapter) {
    const auto families =
        enumerate<VkQueueFamilyProperties>(std::bind_front(vkGetPhysicalDeviceQueueFamilyProperties, adapter.handle));
    const auto best = std::ranges::max_element(families, {}, [](const VkQueueFamilyProperties& family) {
        return std::tuple((family.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0, family.timestampValidBits > 0,
                          (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0);
    });
    adapter.queue_family = best - families.begin();
    adapter.timestamp_bits = best->timestampValidBits;
    const auto dma = std::ranges::find_if(families, [](const VkQueueFamilyProperties& family) {
        return (family.queueFlags & ~VK_QUEUE_SPARSE_BINDING_BIT) == VK_QUEUE_TRANSFER_BIT;
    });
    adapter.transfer_family = (dma == families.end() ? best : dma) - families.begin();
}

// A structure may be in a query only if the device has its version or extension.
void query(Adapter& adapter) {
    const auto offered = enumerate<VkExtensionProperties>(
        std::bind_front(vkEnumerateDeviceExtensionProperties, adapter.handle, nullptr));
    const auto enable = [&](const char* name) {
        if (lists(offered, name)) adapter.extensions.push_back(name);
        return adapter.enables(name);
    };
    Features& features = adapter.features;
    Properties& properties = adapter.properties;
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    const bool v13 = adapter.version >= VK_API_VERSION_1_3;

    chain(all, properties.v11);
    chain(all, properties.driver);
    chain(all, properties.floats);
    chain(features.all, features.small_types);
    chain(features.all, features.half_storage);
    chain(features.all, features.subgroup_types);
    chain(features.all, features.timeline);

    if (v13 || enable(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
        chain(all, properties.subgroup_size);
        chain(features.all, features.subgroup_size);
    }
    if (v13 || enable(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) {
        chain(all, properties.maintenance);
        chain(features.all, features.maintenance);
    }
    if (v13 || enable(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) chain(features.all, features.dot);
    if (enable(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) {
        chain(features.all, features.matrix);
        chain(features.all, features.memory_model);
    }
    if (enable(VK_KHR_SHADER_SUBGROUP_UNIFORM_CONTROL_FLOW_EXTENSION_NAME)) chain(features.all, features.reconvergence);
    if (enable(VK_EXT_PIPELINE_ROBUSTNESS_EXTENSION_NAME)) chain(features.all, features.robustness);
    if (os::environment("MILLRACE_SHADER_STATISTICS") && enable(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME)) {
        chain(features.all, features.statistics);
    }
    if (lists(offered, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(all, properties.nvidia);
    if (lists(offered, VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME)) chain(all, properties.amd);
    if (lists(offered, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME)) chain(all, properties.bus);
    enable("VK_KHR_portability_subset");  // A device that has it must be opened with it.
    enable(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    enable(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);

    vkGetPhysicalDeviceProperties2(adapter.handle, &all);
    vkGetPhysicalDeviceFeatures2(adapter.handle, &features.all);
    features.all.features = {.shaderInt16 = features.all.features.shaderInt16};
    features.matrix.cooperativeMatrixRobustBufferAccess = VK_FALSE;
}

VkInstance create_instance(bool with_messages) {
    const VkApplicationInfo application{
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Millrace", .apiVersion = our_version};
    std::vector<const char*> extensions;
    if (with_messages) extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
    // Without this, the loader hides drivers that are built on another API, such as MoltenVK.
    const bool lists_layered =
        lists(enumerate<VkExtensionProperties>(std::bind_front(vkEnumerateInstanceExtensionProperties, nullptr)),
              VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
    if (lists_layered) extensions.push_back(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
    const VkInstanceCreateFlags flags = lists_layered ? VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR : 0;
    const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                    .flags = flags,
                                    .pApplicationInfo = &application,
                                    .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                    .ppEnabledExtensionNames = extensions.data()};
    VkInstance instance = VK_NULL_HANDLE;
    check(vkCreateInstance(&info, nullptr, &instance), "start");
    return instance;
}

VkDebugUtilsMessengerEXT create_messenger(VkInstance instance) {
    const VkDebugUtilsMessengerCreateInfoEXT info{.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
                                                  .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                                                                     VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
                                                  .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
                                                  .pfnUserCallback = report};
    VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
    check(MILLRACE_VULKAN_FUNCTION(instance, vkCreateDebugUtilsMessengerEXT)(instance, &info, nullptr, &messenger),
          "listen to its layers");
    return messenger;
}

}  // namespace

Adapter::Adapter(VkInstance owner, VkPhysicalDevice device) : instance(owner), handle(device) {
    vkGetPhysicalDeviceProperties(handle, &properties.core);
    version = std::min(our_version, properties.core.apiVersion);
    if (version < VK_API_VERSION_1_2) return;
    choose_queue(*this);
    query(*this);
    if (features.matrix.cooperativeMatrix == VK_FALSE) return;
    properties.matrices = enumerate<VkCooperativeMatrixPropertiesKHR>(
        std::bind_front(MILLRACE_VULKAN_FUNCTION(instance, vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR), handle),
        {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
}

bool Adapter::enables(std::string_view extension) const { return std::ranges::contains(extensions, extension); }

Instance::Instance() : handle_(nullptr, [](VkInstance instance) { vkDestroyInstance(instance, nullptr); }) {
    const bool layered = os::environment("VK_INSTANCE_LAYERS").has_value();
    handle_.reset(create_instance(layered));
    std::string too_old;
    for (VkPhysicalDevice device :
         enumerate<VkPhysicalDevice>(std::bind_front(vkEnumeratePhysicalDevices, handle_.get()))) {
        auto adapter = std::make_unique<Adapter>(handle_.get(), device);
        if (adapter->version >= VK_API_VERSION_1_2) {
            adapters_.push_back(std::move(adapter));
        } else {
            too_old = adapter->properties.core.deviceName;
        }
    }
    require(!adapters_.empty() || too_old.empty(), too_old, " lacks Vulkan 1.2; update its driver");
    // Software devices are often listed first, but people expect device 0 to be their best card.
    // Of two drivers for one card the first is used, and AMD has given up its AMDVLK for RADV.
    std::ranges::stable_sort(adapters_, {}, [](const auto& adapter) {
        const Properties& properties = adapter->properties;
        return std::pair(kind_of(properties), properties.driver.driverID == VK_DRIVER_ID_AMD_OPEN_SOURCE);
    });
    if (layered) messenger_ = create_messenger(handle_.get());
}

Instance::~Instance() {
    if (messenger_ == VK_NULL_HANDLE) return;
    MILLRACE_VULKAN_FUNCTION(handle_.get(), vkDestroyDebugUtilsMessengerEXT)(handle_.get(), messenger_, nullptr);
}

std::vector<DeviceInfo> Instance::describe() const {
    std::vector<DeviceInfo> devices(adapters_.size());
    std::ranges::transform(adapters_, devices.begin(), [](const auto& adapter) { return vulkan::describe(*adapter); });
    return devices;
}

}  // namespace millrace::vulkan
