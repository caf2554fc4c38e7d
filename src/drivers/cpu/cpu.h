#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/thread_pool.h"
#include "device/backend.h"

/// The host as a device, linked into the program. Its commands are host functions, and each call on its stream has
/// finished when it returns.
namespace millrace::cpu {

/// Of the one device, "cpu", without opening it.
DeviceInfo describe();

/// 0 threads stands for `default_threads()`.
std::unique_ptr<Device> open(int threads = 0);

/// The back end whose one device that is.
std::unique_ptr<Backend> make_backend(int threads);

/// A buffer over memory that is already there, such as a mapped file, which it must not then be used to write.
/// The buffer holds on to `owner`.
std::shared_ptr<Buffer> wrap(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = {});

/// The threads of a device that `open` gave. Throws for any other.
ThreadPool& pool_of(Device& device);

}  // namespace millrace::cpu
