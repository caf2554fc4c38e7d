#include <unordered_map>

#include "formats/metadata.h"
#include "text/jinja/filters.h"
#include "text/jinja/operators.h"

namespace millrace::jinja {
namespace {

using Kind = Value::Kind;
using Self = const Value&;
using Test = bool (*)(Self self, const Value& other);

template <Kind Wanted>
bool is_of_kind(Self self, const Value& /*other*/) {
    return self.is(Wanted);
}

const std::unordered_map<std::string_view, Test>& tests() {
    static const std::unordered_map<std::string_view, Test> table{
        {"undefined", is_of_kind<Kind::undefined>},
        {"none", is_of_kind<Kind::none>},
        {"boolean", is_of_kind<Kind::boolean>},
        {"integer", is_of_kind<Kind::integer>},
        {"float", is_of_kind<Kind::real>},
        {"string", is_of_kind<Kind::string>},
        {"mapping", is_of_kind<Kind::mapping>},
        {"defined", [](Self self, Self) { return self.is_defined(); }},
        {"number", [](Self self, Self) { return self.is_number(); }},
        {"iterable", [](Self self, Self) { return self.is_iterable(); }},
        {"sequence", [](Self self, Self) { return self.is_iterable() && self.flavour() < Value::Flavour::view; }},
        {"callable",
         [](Self self, Self) { return self.is(Kind::object) ? self.object().is_callable() : !self.is_defined(); }},
        {"escaped", [](Self self, Self) { return self.flavour() == Value::Flavour::markup; }},
        {"true", [](Self self, Self) { return self.is(Kind::boolean) && self.truth(); }},
        {"false", [](Self self, Self) { return self.is(Kind::boolean) && !self.truth(); }},
        {"odd", [](Self self, Self) { return operate("%", self, 2) == 1; }},
        {"even", [](Self self, Self) { return operate("%", self, 2) == 0; }},
        {"divisibleby", [](Self self, Self other) { return operate("%", self, other) == 0; }},
        {"sameas", [](Self self, Self other) { return self.kind() == other.kind() && self == other; }},
        {"lower", [](Self self, Self) { return find_string_method("islower")(stringified(self), {}).truth(); }},
        {"upper", [](Self self, Self) { return find_string_method("isupper")(stringified(self), {}).truth(); }},
        {"filter", [](Self self, Self) { return is_filter(self.text()); }},
        {"test", [](Self self, Self) { return tests().contains(self.text()); }},
    };
    return table;
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
    static const std::unordered_map<std::string_view, std::string_view> comparisons{
        {"==", "=="}, {"eq", "=="}, {"equalto", "=="},    {"!=", "!="}, {"ne", "!="}, {"<", "<"},
        {"lt", "<"},  {"<=", "<="}, {"lessthan", "<"},    {"le", "<="}, {">", ">"},   {"gt", ">"},
        {">=", ">="}, {"ge", ">="}, {"greaterthan", ">"}, {"in", "in"}};
    spend(2);
    const Value other = arguments.get(0, "");
    if (const auto test = tests().find(name); test != tests().end()) return test->second(subject, other);
    const auto comparison = comparisons.find(name);
    if (comparison == comparisons.end()) raise("there is no test named '", printable(name), "'");
    return compare(comparison->second, subject, other);
}

}  // namespace millrace::jinja
