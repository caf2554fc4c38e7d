#include "base/parse.h"

namespace millrace {

Parsed parse_number(std::string_view text, double& value) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    return {static_cast<size_t>(end - text.data()), error == std::errc()};
}

}  // namespace millrace
