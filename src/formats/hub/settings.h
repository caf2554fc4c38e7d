#pragma once

#include <string>

/// What the environment says about the hub, read as Hugging Face's own tools read it.
namespace millrace::formats {

/// $HF_HOME, or its default.
std::string hub_home();

/// The cache of Hugging Face's own tools. Millrace only reads there.
std::string shared_cache();

struct HubSettings {
    std::string offline_by;  ///< the variable that forbids the network, if any; then nothing else is read
    std::string endpoint;    ///< with no slash at its end
    std::string token;       ///< may be empty
    int answer_seconds = 0;  ///< that the hub may stay silent when asked about a repository
    int download_seconds = 0;

    static HubSettings read();
};

}  // namespace millrace::formats
