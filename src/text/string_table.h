#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

/// Numbered strings in one allocation, so that a vocabulary loads in milliseconds.
class StringList {
public:
    void add(std::string_view text) {
        pool_ += text;
        ends_.push_back(pool_.size());
    }

    int size() const { return static_cast<int>(ends_.size()) - 1; }

    std::string_view operator[](int index) const {
        return {pool_.data() + ends_[index], ends_[index + 1] - ends_[index]};
    }

private:
    std::string pool_;
    std::vector<size_t> ends_{0};
};

/// A StringList that also finds a string's number.
class StringTable {
public:
    static constexpr int absent = -1;

    explicit StringTable(size_t capacity = 0) : slots_(std::bit_ceil(2 * capacity + 1), absent) {}

    /// Of equal strings, the first that is `findable` is found. At most `capacity` may be added.
    void add(std::string_view text, bool findable = true) {
        if (findable) {
            int32_t& slot = slots_[slot_of(text)];
            if (slot == absent) slot = list_.size();
        }
        list_.add(text);
    }

    int find(std::string_view text) const { return slots_[slot_of(text)]; }
    int size() const { return list_.size(); }
    std::string_view operator[](int index) const { return list_[index]; }

private:
    size_t slot_of(std::string_view text) const {
        const size_t mask = slots_.size() - 1;
        size_t slot = std::hash<std::string_view>{}(text)&mask;
        while (slots_[slot] != absent && list_[slots_[slot]] != text) slot = (slot + 1) & mask;
        return slot;
    }

    StringList list_;
    std::vector<int32_t> slots_;
};

}  // namespace millrace
