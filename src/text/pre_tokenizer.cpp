#include "text/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "base/error.h"
#include "text/utf8.h"

namespace millrace {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

struct PreTokenizer::Pattern {
    Owned<pcre2_code> code;
};

struct PreTokenizer::Search {
    const Visitor& visit;
    Owned<pcre2_match_data> match{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
    Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

PreTokenizer::PreTokenizer(const PreTokenizerRule& rule) : groups_thousands_(rule.groups_thousands) {
    for (const std::string& pattern : rule.patterns) {
        int error = 0;
        PCRE2_SIZE offset = 0;
        constexpr uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NO_AUTO_CAPTURE;
        pcre2_code* code = pcre2_compile(units(pattern), pattern.size(), options, &error, &offset, nullptr);
        require(code != nullptr, "PCRE2 cannot compile the pre-tokenizer's pattern (error ", error, ")");
        patterns_.push_back({{code, pcre2_code_free}});
        pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    }
}

PreTokenizer::~PreTokenizer() = default;

void PreTokenizer::split(std::string_view text, const Visitor& visit) const {
    Search search{visit};
    // The patterns are our own and take linear time, but one long word would pass the default limit.
    pcre2_set_match_limit(search.context.get(), UINT32_MAX);
    split_from(0, text, search);
}

void PreTokenizer::split_from(size_t step, std::string_view text, Search& search) const {
    if (text.empty()) return;
    if (step == patterns_.size()) return search.visit(text);
    size_t done = 0;
    while (done < text.size()) {
        const int found = pcre2_match(patterns_[step].code.get(), units(text), text.size(), done,
                                      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, search.match.get(), search.context.get());
        if (found == PCRE2_ERROR_NOMATCH) break;
        require(found >= 0, "PCRE2 cannot split the text (error ", found, ")");
        const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(search.match.get());
        const size_t start = bounds[0];
        const std::string_view word = text.substr(start, bounds[1] - start);
        split_from(step + 1, text.substr(done, start - done), search);
        if (step == 0 && groups_thousands_) {
            split_thousands(word, search);
        } else {
            split_from(step + 1, word, search);
        }
        done = start + word.size();
    }
    split_from(step + 1, text.substr(done), search);
}

void PreTokenizer::split_thousands(std::string_view digits, Search& search) const {
    auto left = std::ranges::count_if(digits, [](char byte) { return !is_continuation_byte(byte); });
    size_t start = 0;
    for (size_t end = 0; end < digits.size();) {
        end = next_character(digits, end);
        if (--left % 3 != 0) continue;
        split_from(1, digits.substr(start, end - start), search);
        start = end;
    }
}

}  // namespace millrace
