#include "server/fields.h"

#include <cmath>

#include "formats/metadata.h"

namespace millrace::server {
namespace {

bool is_listed(std::string_view word, std::string_view list) {
    return !word.contains(' ') && cat(' ', list, ' ').contains(cat(' ', word, ' '));
}

}  // namespace

void Field::want(std::string_view what) const { refuse(*this ? "must be " : "is required, and must be ", what); }

Field Field::operator[](std::string_view key) const {
    if (*this) members();
    return {(*value_)[key], cat(path_, path_.empty() ? "" : ".", printable(key))};
}

const Json::Object& Field::members() const {
    if (!value_->object()) want("an object");
    return *value_->object();
}

std::vector<Field> Field::items(size_t least, size_t most) const {
    const Json::Array* values = value_->array();
    if (!values || values->size() < least || values->size() > most)
        want(cat("a list of ", least, " to ", most, " items"));
    std::vector<Field> fields;
    for (const Json& value : *values) fields.emplace_back(value, cat(path_, '[', fields.size(), ']'));
    return fields;
}

const std::string& Field::text() const {
    if (!value_->text()) want("a string");
    return *value_->text();
}

const std::string& Field::one_of(std::string_view choices) const {
    if (!is_listed(text(), choices))
        refuse("is '", printable(text()), "', which is not supported; use one of: ", choices);
    return text();
}

bool Field::flag(bool fallback) const {
    if (*this && !value_->flag()) want("true or false");
    return *this ? *value_->flag() : fallback;
}

int64_t Field::integer(int64_t least, int64_t most) const {
    const double real = value_->number().value_or(0.5);
    const bool is_whole = value_->integer() || (std::floor(real) == real && std::abs(real) < 1e18);
    const int64_t number = value_->integer() ? *value_->integer() : is_whole ? static_cast<int64_t>(real) : 0;
    if (!is_whole || number < least || number > most) want(cat("an integer from ", least, " to ", most));
    return number;
}

float Field::real(double least, double most, float fallback) const {
    if (!*this) return fallback;
    const std::optional<double> number = value_->number();
    if (!number || *number < least || *number > most) want(cat("a number from ", least, " to ", most));
    return static_cast<float>(*number);
}

void Field::allow_only(std::string_view known) const {
    for (const auto& [key, value] : members()) {
        if (!value.is_null() && !is_listed(key, known)) (*this)[key].refuse("is not supported");
    }
}

}  // namespace millrace::server
