#include "server/http_server.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
#define CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND 200'000
#include <httplib.h>

#include <atomic>
#include <future>
#include <thread>

#include "base/error.h"
#include "server/api.h"

namespace millrace::server {
namespace {

using Handling = httplib::Server::HandlerResponse;

Response too_large() {
    return error_response(
        413, cat("the request's body is larger than the limit of ", HttpServer::largest_body >> 20, " MiB"));
}

/// A thread for each connection; past the limit, connections wait to be accepted. The library's pool, when it may
/// grow, can leave a connection waiting behind a long stream. At a fixed size its hundreds of threads each keep a
/// stack and a cache of freed memory, which swell for minutes.
class ConnectionThreads final : public httplib::TaskQueue {
public:
    explicit ConnectionThreads(size_t most) : most_(most) {}

    bool enqueue(std::function<void()> task) override try {
        while (count_running() >= most_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        threads_.push_back(std::async(std::launch::async, std::move(task)));
        return true;
    } catch (const std::system_error&) {
        return false;
    }

    void shutdown() override { threads_.clear(); }

private:
    size_t count_running() {
        std::erase_if(threads_, [](const std::future<void>& thread) {
            return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
        });
        return threads_.size();
    }

    size_t most_;
    std::vector<std::future<void>> threads_;
};

}  // namespace

std::string base64(const std::string& bytes) { return httplib::detail::base64_encode(bytes); }

class HttpServer::Listener {
public:
    Listener(Access given, int wanted_port, int connections) : access(std::move(given)) {
        access.check();
        configure(connections);
        server_.set_pre_routing_handler(
            [this](const httplib::Request& request, httplib::Response& out) { return admit(request, out); });
        server_.Post(".*", [this](const httplib::Request& request, httplib::Response& out,
                                  const httplib::ContentReader& read) { post(request, out, read); });
        server_.set_error_handler(httplib::Server::HandlerWithResponse(close_after_error));
        server_.set_exception_handler(
            [this](const httplib::Request&, httplib::Response& out, const std::exception_ptr&) {
                send(error_response(500, "the request could not be handled"), out);
            });
        port = wanted_port == 0                                 ? server_.bind_to_any_port(access.host)
               : server_.bind_to_port(access.host, wanted_port) ? wanted_port
                                                                : -1;
        require(port > 0, "cannot listen on ", access.host, " port ", wanted_port,
                ": the port is taken, or the address is not this machine's; choose another with --port or --host");
        thread_ = std::thread([this] { server_.listen_after_bind(); });
        server_.wait_until_ready();
    }

    ~Listener() { stop(); }

    void stop() {
        if (!thread_.joinable()) return;
        // The library drops a stream that has not begun when it stops.
        is_stopping_ = true;
        while (presence_.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        server_.stop();
        thread_.join();
    }

    Access access;
    int port = 0;
    std::atomic<Api*> api = nullptr;

private:
    void configure(int connections) {
        constexpr int patience = 30;  // seconds
        // A refused body is read and dropped, up to this much, so that a client that sends it all sees the refusal.
        constexpr size_t most_drained = size_t{1} << 30;
        server_.new_task_queue = [connections] { return new ConnectionThreads(connections); };
        // The default, SO_REUSEPORT, would let two servers share a port without a word.
        server_.set_socket_options(
            [](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
        server_.set_tcp_nodelay(true);
        server_.set_payload_max_length(most_drained);
        server_.set_read_timeout(patience);
        server_.set_write_timeout(patience);
        server_.set_keep_alive_timeout(patience);
        server_.set_keep_alive_max_count(SIZE_MAX);
    }

    /// Answers all but a POST that may go on to its handler, before its body is read.
    Handling admit(const httplib::Request& request, httplib::Response& out) {
        std::optional<Response> response = refuse_stranger(request, out);
        if (!response) response = answer_at_once(request, out);
        if (!response) return Handling::Unhandled;
        send(std::move(*response), out);
        return Handling::Handled;
    }

    std::optional<Response> refuse_stranger(const httplib::Request& request, httplib::Response& out) const {
        if (auto refusal = access.refuse_host(request.get_header_value("Host", "localhost"))) return refusal;
        if (request.has_header("Origin")) {
            if (auto refusal = access.refuse_origin(request.get_header_value("Origin"))) return refusal;
            out.set_header("Access-Control-Allow-Origin", request.get_header_value("Origin"));
            out.set_header("Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
            out.set_header("Vary", "Origin");
        }
        if (request.method == "OPTIONS" || Api::is_public(request.path)) return std::nullopt;
        return access.refuse_key(request.get_header_value("Authorization"));
    }

    std::optional<Response> answer_at_once(const httplib::Request& request, httplib::Response& out) {
        const std::string method(Api::method_of(request.path));
        if (method.empty()) return error_response(404, "there is no such endpoint; OpenAI's are under /v1");
        if (request.method == "OPTIONS") {
            out.set_header("Access-Control-Allow-Methods", method);
            out.set_header("Access-Control-Allow-Headers", request.get_header_value("Access-Control-Request-Headers"));
            return Response{204};
        }
        if ((request.method == "HEAD" ? "GET" : request.method) != method) {
            out.set_header("Allow", method);
            return error_response(405, cat("this endpoint takes ", method));
        }
        if (request.get_header_value_u64("Content-Length") > largest_body) return too_large();
        if (request.is_multipart_form_data()) return error_response(415, "the body must be JSON");
        if (!api) return error_response(503, "the model is being loaded", "loading");
        return method == "GET" ? std::optional(api.load()->get(request.path)) : std::nullopt;
    }

    void post(const httplib::Request& request, httplib::Response& out, const httplib::ContentReader& read) {
        std::string body;
        size_t size = 0;
        const bool is_whole = read([&](const char* data, size_t count) {
            size += count;
            if (size <= largest_body) body.append(data, count);
            return true;
        });
        if (size > largest_body) return send(too_large(), out);
        if (!is_whole) return send(error_response(400, "the body could not be read"), out);
        const std::shared_ptr<int> presence = presence_;
        if (is_stopping_) return send(error_response(503, "the server is shutting down", "draining"), out);
        send(api.load()->post(request.path, body, request.is_connection_closed), out);
    }

    void send(Response response, httplib::Response& out) {
        out.status = response.status;
        if (Api* offered = api) offered->statistics().count_response(response.status);
        out.set_header("X-Request-Id", "req_" + random_word(24));
        if (response.status == 401) out.set_header("WWW-Authenticate", "Bearer");
        if (response.status == 503) out.set_header("Retry-After", "1");
        const std::string type(response.content_type);
        if (!response.stream) return out.set_content(std::move(response.body), type);
        out.set_header("Cache-Control", "no-cache");
        out.set_header("X-Accel-Buffering", "no");
        out.set_chunked_content_provider(
            type, [stream = std::move(response.stream), presence = presence_](size_t, httplib::DataSink& sink) {
                stream([&](std::string_view text) { return sink.write(text.data(), text.size()); });
                sink.done();
                return true;
            });
    }

    /// After a malformed request the library would read on, and take its body for a further request that has no
    /// Origin. A provider that fails is the one way to make it close the connection.
    static Handling close_after_error(const httplib::Request& /*request*/, httplib::Response& out) {
        std::string body = std::exchange(out.body, {});
        if (body.empty()) body = error_response(out.status, httplib::status_message(out.status)).body;
        out.headers.erase("Content-Type");
        out.set_content_provider(body.size(), "application/json", [body](size_t, size_t, httplib::DataSink& sink) {
            sink.write(body.data(), body.size());
            return false;
        });
        return Handling::Handled;
    }

    httplib::Server server_;
    std::thread thread_;
    std::shared_ptr<int> presence_ = std::make_shared<int>();  ///< Each response under way holds a copy.
    std::atomic<bool> is_stopping_ = false;
};

HttpServer::HttpServer(Access access, int port, int connections)
    : listener_(std::make_unique<Listener>(std::move(access), port, connections)) {}

HttpServer::~HttpServer() = default;

void HttpServer::offer(Api& api) { listener_->api = &api; }
void HttpServer::stop() { listener_->stop(); }

std::string HttpServer::url() const {
    const std::string& host = listener_->access.host;
    return cat("http://", host.contains(':') ? cat('[', host, ']') : host, ':', listener_->port);
}

}  // namespace millrace::server
