#include "formats/open.h"

namespace millrace {

Gguf open_model(const std::string& model, const Progress& /*progress*/) { return Gguf::open(model); }

}  // namespace millrace
