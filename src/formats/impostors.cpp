#include "formats/impostors.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "base/error.h"

namespace millrace {

void refuse_impostor(std::string_view path, std::string_view bytes) {
    require(!bytes.empty(), path, " is empty; download it again");
    require(!bytes.starts_with("version https://git-lfs"), path,
            " is a Git LFS pointer, not the model; run `git lfs pull`");
    std::string start(bytes.substr(0, 256));
    std::ranges::transform(start, start.begin(), [](unsigned char letter) { return std::tolower(letter); });
    const bool is_page = !start.contains('\0') && (start.contains("<!doctype html") || start.contains("<html"));
    require(!is_page, path, " is an HTML page, not the model; download the file itself, not the page about it");
}

}  // namespace millrace
