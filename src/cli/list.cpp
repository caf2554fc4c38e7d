#include "base/log.h"
#include "base/os.h"
#include "cli/command.h"
#include "cli/table.h"
#include "formats/metadata.h"
#include "formats/store.h"

namespace millrace::cli {
namespace {

std::string origin_of(const formats::StoredModel& model) {
    if (!model.is_ready()) return "incomplete";
    return model.converter == 0 ? "fetched" : "converted";
}

int list(Flags& flags) {
    flags.parse();
    Table rows{{"MODEL", "SIZE", "STATE", "FILE"}};
    for (const formats::StoredModel& model : formats::stored_models()) {
        rows.push_back({model.name(), readable_size(os::folder_size(model.folder)), origin_of(model),
                        printable(model.is_ready() ? model.path() : model.folder, 4096)});
    }
    if (rows.size() == 1) {
        notice("no model has been fetched or converted; try `millrace pull owner/name`");
    } else {
        print(lay_out(rows));
    }
    return 0;
}

int remove(Flags& flags) {
    std::string model;
    flags.add_model(model);
    flags.parse();
    for (const formats::StoredModel& removed : formats::remove_stored(model))
        print(cat("removed ", removed.name(), '\n'));
    return 0;
}

const Command list_command("list", "Show the models that Millrace fetched or converted", list);
const Command remove_command("rm", "Delete a model that Millrace fetched or converted; with no QUANT, all its versions",
                             remove);

}  // namespace
}  // namespace millrace::cli
