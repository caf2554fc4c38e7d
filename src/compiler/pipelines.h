#pragma once

#include <map>
#include <span>
#include <string>

#include "base/thread_pool.h"
#include "compiler/binding.h"

namespace millrace::compiler {

/// The compiled kernels of all devices, each printed and compiled once.
class Pipelines {
public:
    struct Request {
        Device* device;
        const gpu::Launch* launch;
        Dispatch* dispatch;
    };

    /// With a `dump_folder`, each source is written there.
    explicit Pipelines(std::string dump_folder) : dump_folder_(std::move(dump_folder)) {}

    /// Gives each dispatch its pipeline, compiling those that are new in parallel. Returns how many were.
    size_t provide(std::span<const Request> requests, ThreadPool& pool);

private:
    using Key = std::pair<Device*, std::string>;

    std::shared_ptr<Pipeline> compile(const Request& request) const;

    std::string dump_folder_;
    std::map<Key, std::shared_ptr<Pipeline>> pipelines_;
};

}  // namespace millrace::compiler
