#pragma once

#include <memory>
#include <string>

#include "server/access.h"

namespace millrace::server {

class Api;

class HttpServer {
public:
    static constexpr size_t largest_body = size_t{16} << 20;

    /// Listens at once, so that a port that is taken shows before a model is loaded; port 0 takes a free one.
    /// Until `offer`, every request is answered with 503. Further connections than `connections` wait.
    HttpServer(Access access, int port, int connections);
    ~HttpServer();

    /// `api` must stay until `stop` has returned.
    void offer(Api& api);
    /// Lets the responses that have begun end, then stops listening.
    void stop();

    std::string url() const;

private:
    class Listener;
    std::unique_ptr<Listener> listener_;
};

}  // namespace millrace::server
