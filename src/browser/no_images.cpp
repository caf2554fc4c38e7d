// What only images need. The browser's build has no decoders, and loads no image encoder.
#include "base/error.h"
#include "formats/hub/digest.h"
#include "media/image.h"

namespace millrace {
namespace {

[[noreturn]] void refuse() { fail<UsageError>("Millrace takes no images in a browser"); }

}  // namespace

media::Image media::decode(std::string_view /*file*/) { refuse(); }
std::string formats::sha256(std::string_view /*text*/) { refuse(); }

}  // namespace millrace
