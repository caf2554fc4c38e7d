#pragma once

#include <map>
#include <mutex>
#include <span>
#include <stop_token>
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

    /// With a `dump_folder`, each source is written there. With `checks_keys`, every kernel is traced again each time
    /// it is asked for, and it is an error if two that differ have one key.
    Pipelines(std::string dump_folder, bool checks_keys)
        : dump_folder_(std::move(dump_folder)), checks_keys_(checks_keys) {}

    /// Gives each dispatch its pipeline, compiling those that are new in parallel. Returns how many were.
    /// Several threads may call it, and none waits while another compiles. After a `stop` it leaves the rest without.
    size_t provide(std::span<const Request> requests, ThreadPool& pool, const std::stop_token& stop = {});

private:
    using Key = std::pair<Device*, std::string>;

    std::shared_ptr<Pipeline> compile(const Request& request) const;
    void check_key(const Key& key, const Request& request);

    std::string dump_folder_;
    bool checks_keys_;
    std::mutex mutex_;
    std::map<Key, uint64_t> fingerprints_;
    std::map<Key, std::shared_ptr<Pipeline>> pipelines_;
};

}  // namespace millrace::compiler
