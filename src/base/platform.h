#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// What else differs between systems. Paths are UTF-8 everywhere, and those that Millrace makes have forward slashes.
namespace millrace::os {

#ifdef _WIN32
constexpr bool is_windows = true;
#else
constexpr bool is_windows = false;
#endif

/// A program calls it first, with what `main` was given. It sets the standard streams up for UTF-8 and for bytes as
/// they are, and returns the arguments in UTF-8.
std::vector<std::string> start_program(int count, char** arguments);

/// As the environment names it.
std::optional<std::string> home_folder();

/// With the home folder for a leading `~`.
std::string with_home(const std::string& path);

/// Of a path that `real_path` gave, as opposed to a name on the hub.
constexpr bool is_absolute(std::string_view path) {
    return path.starts_with('/') || (is_windows && path.size() > 2 && path.substr(1, 2) == ":/");
}

std::string host_name();

struct ArmFeatures {
    bool dotprod = false;  ///< and the cryptographic extension
    bool i8mm = false;     ///< and those, and arithmetic on f16 and bf16
};

ArmFeatures arm_features();

}  // namespace millrace::os
