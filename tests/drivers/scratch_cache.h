#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>

#include "base/cat.h"
#include "base/os.h"

namespace millrace::test {

/// Points the kernel cache at an empty folder while it lives.
class ScratchCache {
public:
    ScratchCache() { setenv("XDG_CACHE_HOME", root_.c_str(), 1); }
    ScratchCache(const ScratchCache&) = delete;
    ScratchCache& operator=(const ScratchCache&) = delete;

    ~ScratchCache() {
        setenv("XDG_CACHE_HOME", previous_.c_str(), 1);
        os::remove(root_);
    }

    std::vector<std::string> entries() const {
        std::vector<std::string> paths = os::list_folder(folder_);
        for (std::string& path : paths) path = cat(folder_, '/', path);
        return paths;
    }

    void clear() const { os::remove(folder_); }

    /// Puts a file in the folder's place. Permissions would not stop a test that runs as root.
    void obstruct() const {
        clear();
        os::write_atomically(folder_, "");
    }

private:
    std::string previous_ = os::user_cache_folder();
    std::string root_ = cat(testing::TempDir(), "millrace-kernels-", getpid());
    std::string folder_ = root_ + "/millrace/kernels";
};

}  // namespace millrace::test
