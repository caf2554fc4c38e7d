#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::formats {

/// A read-only view of a value in a JSON document, whose errors name the file and the key. What is absent reads as
/// null, as do its members, and a getter with a fallback gives that for null.
class Json {
public:
    Json() = default;

    /// Also takes Python's bare Infinity, as a very large number.
    static Json parse(std::string_view text, std::string_view source);

    /// Null if there is no such file.
    static Json read(const std::string& path);

    /// `text` as a JSON string.
    static std::string quote(std::string_view text);

    explicit operator bool() const;
    bool operator==(const Json& other) const;
    Json operator[](std::string_view key) const;

    /// True for a member whose value is null, too.
    [[nodiscard]] bool has(std::string_view key) const;
    [[nodiscard]] bool is_text() const;
    [[nodiscard]] bool is_array() const;
    [[nodiscard]] bool is_object() const;

    [[nodiscard]] int64_t integer() const;
    [[nodiscard]] int64_t integer_in(int64_t low, int64_t high) const;
    [[nodiscard]] double real() const;
    [[nodiscard]] std::string_view text() const;
    [[nodiscard]] int64_t integer(int64_t fallback) const { return *this ? integer() : fallback; }
    [[nodiscard]] double real(double fallback) const { return *this ? real() : fallback; }
    [[nodiscard]] std::string_view text(std::string_view fallback) const { return *this ? text() : fallback; }
    [[nodiscard]] bool flag(bool fallback = false) const;

    /// An array's elements or an object's members; none for null.
    [[nodiscard]] std::vector<Json> elements() const;
    [[nodiscard]] std::vector<Json> members() const;

    /// The key that led here; for an element, its array's.
    [[nodiscard]] const std::string& key() const { return key_; }

    /// The value, cut short for a message.
    [[nodiscard]] std::string describe() const;

    /// Fails with "FILE: KEY is VALUE, but REASON".
    [[noreturn]] void refuse(std::string_view reason) const;

private:
    struct Document;
    [[nodiscard]] Json child(const void* node, std::string_view key) const;

    std::shared_ptr<const Document> document_;
    const void* node_ = nullptr;  ///< the library's value, whose header is too heavy to include here
    std::string key_;
};

}  // namespace millrace::formats
