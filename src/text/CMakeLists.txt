find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_package(utf8proc REQUIRED)
find_package(nlohmann_json REQUIRED)
millrace_room(text USES base formats LINKS ${PCRE2_LIBRARY} utf8proc::utf8proc nlohmann_json::nlohmann_json)
