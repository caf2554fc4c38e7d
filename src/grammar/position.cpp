#include "grammar/position.h"

#include <utility>
#include "base/parse.h"

namespace millrace::grammar {
namespace {

std::optional<double> number_in(const std::string& text) {
    double number = 0;
    return parse_number(text, number).is_all_of(text) ? std::optional(number) : std::nullopt;
}

bool is_space(int letter) { return letter == ' ' || letter == '\n' || letter == '\t'; }

}  // namespace

/// In a loop, since a long list would overflow the stack.
Position::Item::~Item() {
    while (earlier.use_count() == 1) earlier = std::exchange(earlier->earlier, nullptr);
}

bool Position::end_item() {
    if (item_.empty()) return true;
    const std::optional<double> number = number_in(item_);
    for (const Item* item = last_.get(); item; item = item->earlier.get()) {
        if (item->text == item_ || (number && number == item->number)) return false;
    }
    last_ = std::make_shared<Item>(std::exchange(item_, {}), number, last_);
    is_after_item_ = true;
    return true;
}

bool Position::read(Automaton& automaton, int letter) {
    state = automaton.next(state, letter);
    if (state == Automaton::dead) return false;
    if (item_.starts_with('"')) {
        item_ += static_cast<char>(letter);
        const bool was_escaped = std::exchange(is_escaped_, !is_escaped_ && letter == '\\');
        return was_escaped || letter != '"' || end_item();
    }
    if (!is_in_list_ || letter == '[' || letter == '{') {
        *this = Position(state);
        is_in_list_ = automaton.opens_distinct(state);
        return true;
    }
    if (letter != ',' && letter != ']' && !is_space(letter)) {
        item_ += static_cast<char>(letter);
        return true;
    }
    if (!end_item()) return false;
    if (letter == ',') is_after_item_ = false;
    is_in_list_ = letter != ']';
    return true;
}

bool Position::may_repeat() const {
    if (!is_in_list_ || is_after_item_) return false;
    const std::optional<double> number = number_in(item_);
    for (const Item* item = last_.get(); item; item = item->earlier.get()) {
        if (item->text.starts_with(item_) || (number && number == item->number)) return true;
    }
    return false;
}

bool Position::may_repeat_after(char byte) const {
    Position longer = *this;
    longer.item_ += byte;
    return is_in_list_ && (is_space(byte) || !longer.item_.starts_with('"') || longer.may_repeat());
}

bool Position::has_way_on(Automaton& automaton) const {
    std::vector<Position> pending{*this};
    while (!pending.empty()) {
        const Position here = std::move(pending.back());
        pending.pop_back();
        if (!here.may_repeat()) return true;
        for (int letter = 0; letter < 256; ++letter) {
            if (automaton.next(here.state, letter) == Automaton::dead) continue;
            if (is_space(letter) && here.item_.empty()) continue;
            Position further = here;
            if (!further.read(automaton, letter)) continue;
            if (!further.may_repeat()) return true;
            pending.push_back(std::move(further));
        }
    }
    return false;
}

}  // namespace millrace::grammar
