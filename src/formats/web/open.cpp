#include "formats/open.h"

// The page fetches files itself, and converts none.
namespace millrace {

Gguf open_model(const std::string& model, const Progress& /*progress*/, const ModelCheck& /*header_check*/) {
    return Gguf::open(model);
}

std::string mmproj_beside(const std::string& /*path*/) { return ""; }
std::string assistant_beside(const std::string& /*path*/) { return ""; }

}  // namespace millrace
