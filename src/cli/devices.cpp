#include "base/json.h"
#include "base/log.h"
#include "base/printed.h"
#include "cli/command.h"
#include "drivers/drivers.h"

namespace millrace::cli {
namespace {

std::string matrix_text(const MatrixShape& shape) { return cat(shape.m, "x", shape.n, "x", shape.k); }

Json to_json(const BackendStatus& backend, const DeviceInfo& device, bool is_default) {
    const Capabilities& can = device.capabilities;
    Json entry = Json::Object{{"name", device.name},
                              {"backend", backend.name},
                              {"description", device.description},
                              {"driver", device.driver},
                              {"kind", name_of(device.kind)},
                              {"default", is_default},
                              {"total_memory", device.total_memory},
                              {"free_memory", device.free_memory}};
    if (device.dialect == Dialect::Host) return entry;
    entry.set("capabilities", Json::Object{{"subgroup", can.subgroup},
                                           {"f16", can.f16},
                                           {"dot", can.dot},
                                           {"chain", can.chains},
                                           {"matrix", can.matrix ? Json(matrix_text(*can.matrix)) : Json()},
                                           {"max_threads", can.max_threads},
                                           {"shared_bytes", can.shared_bytes},
                                           {"max_binding", can.max_binding},
                                           {"max_buffer", can.max_buffer}});
    return entry;
}

std::string to_text(const DeviceInfo& device, bool is_default) {
    const Capabilities& can = device.capabilities;
    std::string text = printed("%-9s ", device.name.c_str());
    const std::string indent(text.size(), ' ');
    text += cat(device.description, is_default ? " (the default)" : "", "\n", indent, name_of(device.kind), "; ",
                device.free_memory >> 20, " of ", device.total_memory >> 20, " MiB free; ", device.driver, "\n");
    if (device.dialect == Dialect::Host) return text;
    text += cat(indent, can.max_threads, " threads, ", can.shared_bytes >> 10, " KiB shared, bindings of ",
                can.max_binding >> 20, " MiB");
    if (can.subgroup > 0) text += cat(", subgroup ", can.subgroup);
    if (can.f16) text += ", f16";
    if (can.dot) text += ", dot";
    if (can.chains) text += ", chain";
    if (can.matrix) text += cat(", matrix ", matrix_text(*can.matrix));
    return text + "\n";
}

int devices(Flags& flags) {
    bool as_json = false;
    flags.add("--json", as_json, "Print a list of objects; why a back end is absent goes to stderr");
    flags.parse();

    Registry registry = all_backends();
    const std::string best = registry.best().name;
    Json::Array list;
    for (const BackendStatus& backend : registry.list()) {
        for (const DeviceInfo& device : backend.devices) {
            list.push_back(to_json(backend, device, device.name == best));
            if (!as_json) print(to_text(device, device.name == best));
        }
        if (!backend.devices.empty()) continue;
        if (as_json)
            notice(backend.name, " is absent: ", backend.absence);
        else
            print(printed("%-9s absent: %s\n", backend.name.c_str(), backend.absence.c_str()));
    }
    if (as_json) print(Json(list).dump(2) + "\n");
    return 0;
}

const Command command("devices", "List the back ends and their devices", devices);

}  // namespace
}  // namespace millrace::cli
