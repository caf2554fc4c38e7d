// ggml's tables of functions. This file alone uses its private headers, and so needs a llama.cpp checkout.

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include "base/error.h"
#include "compiler/footprint.h"
#include "ggml/offers.h"
#include "ggml/operators.h"

namespace millrace::ggml {
namespace {

Offer& offer_of(ggml_backend_dev_t device) { return *static_cast<Offer*>(device->context); }
Offer& offer_of(ggml_backend_t backend) { return offer_of(backend->device); }
Offer& offer_of(ggml_backend_buffer_type_t type) { return offer_of(type->device); }
Offer& offer_of(ggml_backend_buffer_t buffer) { return offer_of(buffer->buft); }

/// For the calls through which ggml takes no failure: going on would give it wrong data.
template <class Handle, class Work>
void insist(Handle handle, const Work& work) {
    if (!offer_of(handle).attempt(work)) GGML_ABORT("%s failed", offer_of(handle).name.c_str());
}

const char* type_name(ggml_backend_buffer_type_t type) { return offer_of(type).name.c_str(); }

bool is_on(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type->iface.get_name == type_name && type->device == device;
}

bool is_on(ggml_backend_dev_t device, const ggml_tensor* tensor) {
    return is_on(device, (tensor->view_src != nullptr ? tensor->view_src : tensor)->buffer->buft);
}

template <class Handle>
void set_tensor(Handle handle, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
    insist(handle, [&](Session& session) {
        session.store().write(address_of(*tensor) + offset, data, size);
        if (tensor->buffer != nullptr && tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
            session.store().hold_weights(address_of(*tensor));
        }
    });
}

template <class Handle, bool Wait>
void get_tensor(Handle handle, const ggml_tensor* tensor, void* data, size_t offset, size_t size) {
    insist(handle, [&](Session& session) {
        session.store().read(address_of(*tensor) + offset, data, size);
        if (Wait) session.device().synchronize();
    });
}

bool copy_tensor(ggml_backend_dev_t device, const ggml_tensor* from, ggml_tensor* to) {
    if (!is_on(device, from) || !is_on(device, to)) return false;
    insist(device,
           [&](Session& session) { session.store().copy(address_of(*from), address_of(*to), ggml_nbytes(from)); });
    return true;
}

Address base_of(ggml_backend_buffer_t buffer) { return reinterpret_cast<Address>(buffer->context); }

ggml_backend_buffer_i buffer_table() {
    ggml_backend_buffer_i table{};
    table.free_buffer = [](ggml_backend_buffer_t buffer) {
        offer_of(buffer).attempt([&](Session& session) { session.free(base_of(buffer)); });
    };
    table.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
    table.memset_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor, uint8_t value, size_t offset,
                             size_t size) {
        insist(buffer, [&](Session& session) { session.store().fill(address_of(*tensor) + offset, value, size); });
    };
    table.set_tensor = set_tensor<ggml_backend_buffer_t>;
    table.get_tensor = get_tensor<ggml_backend_buffer_t, true>;
    table.cpy_tensor = [](ggml_backend_buffer_t buffer, const ggml_tensor* from, ggml_tensor* to) {
        return copy_tensor(buffer->buft->device, from, to);
    };
    table.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
        insist(buffer, [&](Session& session) { session.store().fill(base_of(buffer), value, buffer->size); });
    };
    return table;
}

ggml_backend_buffer_type_i buffer_type_table() {
    ggml_backend_buffer_type_i table{};
    table.get_name = type_name;
    table.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) -> ggml_backend_buffer_t {
        Address base = 0;
        if (!offer_of(type).attempt([&](Session& session) { base = session.store().allocate(size); })) return nullptr;
        return ggml_backend_buffer_init(type, buffer_table(), std::bit_cast<void*>(base), size);
    };
    table.get_alignment = [](ggml_backend_buffer_type_t type) {
        return compiler::value_alignment(offer_of(type).info);
    };
    table.get_max_size = [](ggml_backend_buffer_type_t type) {
        return std::min(compiler::preferred_buffer, compiler::binding_limit(offer_of(type).info));
    };
    table.get_alloc_size = [](ggml_backend_buffer_type_t type, const ggml_tensor* tensor) {
        return room_for(offer_of(type).info, *tensor);
    };
    return table;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
    const bool done = offer_of(backend).attempt([&](Session& session) {
        if (session.replay(graph->uid)) return;
        std::vector<Node> nodes(graph->n_nodes);
        for (int index = 0; index < graph->n_nodes; ++index) {
            nodes[index] = {graph->nodes[index],
                            graph->use_counts != nullptr ? ggml_node_get_use_count(graph, index) : 0};
        }
        session.compute(nodes, graph->uid);
    });
    return done ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
}

void wait_for(ggml_backend_dev_t device, ggml_backend_event_t event) {
    if (event->context == nullptr) return;
    insist(device, [&](Session& session) { session.device().wait(std::bit_cast<Event>(event->context) - 1); });
}

ggml_backend_i backend_table() {
    ggml_backend_i table{};
    table.get_name = [](ggml_backend_t backend) { return offer_of(backend).name.c_str(); };
    table.free = [](ggml_backend_t backend) {
        offer_of(backend).attempt([](Session& session) { session.device().synchronize(); });
        delete backend;
    };
    table.set_tensor_async = set_tensor<ggml_backend_t>;
    table.get_tensor_async = get_tensor<ggml_backend_t, false>;
    table.cpy_tensor_async = [](ggml_backend_t /*source*/, ggml_backend_t target, const ggml_tensor* from,
                                ggml_tensor* to) { return copy_tensor(target->device, from, to); };
    table.synchronize = [](ggml_backend_t backend) {
        insist(backend, [](Session& session) { session.device().synchronize(); });
    };
    table.graph_compute = compute;
    table.event_record = [](ggml_backend_t backend, ggml_backend_event_t event) {
        insist(backend,
               [&](Session& session) { event->context = std::bit_cast<void*>(session.device().signal() + 1); });
    };
    // A device has one stream, on which its own events have already been waited for.
    table.event_wait = [](ggml_backend_t backend, ggml_backend_event_t event) {
        if (event->device != backend->device) ggml_backend_event_synchronize(event);
    };
    return table;
}

struct Exposed {
    ggml_backend_device device;
    ggml_backend_buffer_type buffers;
};
/// ggml keeps pointers into it.
std::vector<Exposed> exposed;

void get_memory(ggml_backend_dev_t device, size_t* free, size_t* total) {
    *free = offer_of(device).free_memory();
    *total = offer_of(device).info.total_memory;
}

ggml_backend_device_i device_table() {
    ggml_backend_device_i table{};
    table.get_name = [](ggml_backend_dev_t device) { return offer_of(device).name.c_str(); };
    table.get_description = [](ggml_backend_dev_t device) { return offer_of(device).description.c_str(); };
    table.get_memory = get_memory;
    table.get_type = [](ggml_backend_dev_t device) {
        const bool integrated = offer_of(device).info.kind == DeviceKind::Integrated;
        return integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    // With a device id, llama.cpp would drop the device if one of its own back ends had the same card.
    table.get_props = [](ggml_backend_dev_t device, ggml_backend_dev_props* properties) {
        *properties = {};
        properties->name = device->iface.get_name(device);
        properties->description = device->iface.get_description(device);
        properties->type = device->iface.get_type(device);
        properties->caps.async = properties->caps.events = true;
        get_memory(device, &properties->memory_free, &properties->memory_total);
    };
    table.init_backend = [](ggml_backend_dev_t device, const char* /*parameters*/) -> ggml_backend_t {
        static ggml_guid guid = {0x4d, 0x69, 0x6c, 0x6c, 0x72, 0x61, 0x63, 0x65,
                                 0x9b, 0x1e, 0x47, 0xd2, 0x80, 0x3a, 0xc5, 0x6f};
        if (!offer_of(device).attempt([](Session&) {})) return nullptr;
        return new ggml_backend{&guid, backend_table(), device, nullptr};
    };
    table.get_buffer_type = [](ggml_backend_dev_t device) { return &reinterpret_cast<Exposed*>(device)->buffers; };
    table.supports_op = [](ggml_backend_dev_t device, const ggml_tensor* node) {
        return supports(offer_of(device).info, *node);
    };
    table.supports_buft = is_on;
    table.event_new = [](ggml_backend_dev_t device) { return new ggml_backend_event{device, nullptr}; };
    table.event_free = [](ggml_backend_dev_t /*device*/, ggml_backend_event_t event) { delete event; };
    table.event_synchronize = wait_for;
    return table;
}

ggml_backend_reg_t register_devices() noexcept try {
    // ggml renumbers its operators without raising its interface's version.
    require(std::string_view(ggml_version()) == MILLRACE_GGML_VERSION, "the plug-in was built for ggml ",
            MILLRACE_GGML_VERSION, ", but this program has ", ggml_version(),
            "; build it again with MILLRACE_LLAMA_CPP set to this program's checkout");
    static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name = [](ggml_backend_reg_t /*registry*/) { return "Millrace"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t /*registry*/) { return exposed.size(); };
    registry.iface.get_device = [](ggml_backend_reg_t /*registry*/, size_t index) { return &exposed[index].device; };
    const std::vector<Offer*> offers = make_offers();
    exposed.reserve(offers.size());
    for (Offer* offer : offers) {
        Exposed& next = exposed.emplace_back();
        next = {{device_table(), &registry, offer}, {buffer_type_table(), &next.device, nullptr}};
    }
    return &registry;
} catch (const std::exception& error) {
    notice("error: ", error.what());
    return nullptr;
}

}  // namespace
}  // namespace millrace::ggml

extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg* const registry = millrace::ggml::register_devices();
    return registry;
}
