#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace millrace::formats {

struct Request {
    std::string url;
    std::string token;       ///< sent to the URL's own scheme, host and port, and never after a redirect to another
    uint64_t from = 0;       ///< asks for the body from this byte on
    uint64_t until = 0;      ///< and up to this one, which is left out; 0 for the end
    int silent_seconds = 0;  ///< gives up after so long with no byte; 0 for never
    /// Takes each piece of a successful body, with its place in the whole. A server may ignore the range.
    std::function<void(uint64_t offset, std::string_view piece)> receive;
    /// Called at least once a second. An exception from either function ends the transfer and is passed on.
    std::function<void()> tick;
};

struct Response {
    int status = 0;
    std::string failure;    ///< why the transfer broke off, if it did
    bool connected = true;  ///< false if the failure came before any request was sent
    std::string url;        ///< that answered, after any redirects
};

/// GET over HTTP or HTTPS, following redirects, with connections kept between requests.
class Http {
public:
    Http();

    Response get(const Request& request);

    /// Of the last response, with commas between its lines; empty if it had none.
    [[nodiscard]] std::string header(const char* name) const;

    /// Escapes all of a URL's path but its slashes.
    [[nodiscard]] std::string escape_path(std::string_view path) const;

private:
    std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace millrace::formats
