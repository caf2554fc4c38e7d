#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/json.h"

namespace millrace::server {

/// A request is wrong in one field.
struct FieldError : UsageError {
    FieldError(const std::string& field, const std::string& problem, std::string_view code = {})
        : UsageError(cat('\'', field, "' ", problem)), field(field), code(code) {}

    std::string field;
    std::string_view code;
};

/// One value of a request, with its path. Each getter throws FieldError if the value has another type or range.
/// A null counts as absent.
class Field {
public:
    Field(const Json& value, std::string path) : value_(&value), path_(std::move(path)) {}

    explicit operator bool() const { return !value_->is_null(); }
    const Json& json() const { return *value_; }

    Field operator[](std::string_view key) const;
    std::vector<Field> items(size_t least, size_t most) const;
    const Json::Object& members() const;

    const std::string& text() const;
    std::string text(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
    /// One of `choices`, which has spaces between them.
    const std::string& one_of(std::string_view choices) const;
    bool flag(bool fallback = false) const;
    int64_t integer(int64_t least, int64_t most) const;
    int integer(int least, int most, int fallback) const {
        return *this ? static_cast<int>(integer(least, most)) : fallback;
    }
    float real(double least, double most, float fallback) const;

    /// Refuses a member that is not in `known`, which has spaces between them.
    void allow_only(std::string_view known) const;

    template <class... Parts>
    [[noreturn]] void refuse(const Parts&... problem) const {
        throw FieldError(path_.empty() ? "body" : path_, cat(problem...));
    }

private:
    [[noreturn]] void want(std::string_view what) const;

    const Json* value_;
    std::string path_;
};

}  // namespace millrace::server
