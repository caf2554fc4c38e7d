#include "base/platform.h"

#include <unistd.h>

#include <array>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace millrace::os {

std::vector<std::string> start_program(int count, char** arguments) { return {arguments, arguments + count}; }

std::string host_name() {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    return name.data();
}

ArmFeatures arm_features() {
#if defined(__aarch64__) && defined(__linux__)
    const auto has = [](int word, uint64_t bits) { return (getauxval(word) & bits) == bits; };
    const bool dotprod = has(AT_HWCAP, HWCAP_ASIMDDP | HWCAP_AES);
    return {dotprod, dotprod && has(AT_HWCAP, HWCAP_ASIMDHP) && has(AT_HWCAP2, HWCAP2_I8MM | HWCAP2_BF16)};
#else
    return {};
#endif
}

}  // namespace millrace::os
