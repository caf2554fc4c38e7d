#include "compiler/pipelines.h"

#include "base/cat.h"
#include "base/error.h"
#include "base/os.h"
#include "lang/kernel.h"

namespace millrace::compiler {
namespace {

/// Far more than a model needs. Past it, those that no plan uses are dropped.
constexpr size_t max_pipelines = 2048;

std::string key_of(const gpu::Launch& launch, const lang::Signature& signature) {
    std::string key = cat(launch.name, ' ', launch.key, ' ', signature.threads, signature.folded ? " folded" : "",
                          signature.precise ? " precise" : "");
    for (const int binding : signature.binding_of) key += cat(' ', binding, signature.writable[binding] ? 'w' : 'r');
    return key;
}

std::string_view extension_of(Dialect dialect) {
    if (dialect == Dialect::SpirV) return "spv";
    return dialect == Dialect::Wgsl ? "wgsl" : "cl";
}

}  // namespace

std::shared_ptr<Pipeline> Pipelines::compile(const Request& request) const {
    const DeviceInfo& device = request.device->info();
    const Source source =
        lang::print(device.dialect, device.capabilities, request.dispatch->signature, request.launch->build);
    if (!dump_folder_.empty()) {
        const auto hash = static_cast<uint32_t>(std::hash<std::string>()(source.text));
        os::write_atomically(cat(dump_folder_, '/', source.name, '-', hash, '.', extension_of(device.dialect)),
                             source.text);
    }
    return request.device->compile(source);
}

void Pipelines::check_key(const Key& key, const Request& request) {
    const uint64_t traced = lang::fingerprint(
        lang::trace(request.device->info().capabilities, request.dispatch->signature, request.launch->build));
    require(fingerprints_.try_emplace(key, traced).first->second == traced, "two different kernels named ",
            request.launch->name, " have the key ", key.second, "; a constant is missing from it");
}

size_t Pipelines::provide(std::span<const Request> requests, ThreadPool& pool, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (pipelines_.size() > max_pipelines) {
        std::erase_if(pipelines_, [](const auto& entry) { return entry.second.use_count() <= 1; });
    }
    std::map<Key, std::vector<const Request*>> missing;
    for (const Request& request : requests) {
        Key key{request.device, key_of(*request.launch, request.dispatch->signature)};
        if (checks_keys_) check_key(key, request);
        if (const auto found = pipelines_.find(key); found != pipelines_.end()) {
            request.dispatch->command.pipeline = found->second;
        } else {
            missing[std::move(key)].push_back(&request);
        }
    }
    lock.unlock();
    const std::vector<decltype(missing)::value_type> work(missing.begin(), missing.end());
    pool.for_each(std::ssize(work), [&](int64_t index) {
        if (stop.stop_requested()) return;
        const auto& [key, users] = work[index];
        const std::shared_ptr<Pipeline> pipeline = compile(*users.front());
        for (const Request* user : users) user->dispatch->command.pipeline = pipeline;
        const std::scoped_lock adding(mutex_);
        pipelines_[key] = pipeline;
    });
    return work.size();
}

}  // namespace millrace::compiler
