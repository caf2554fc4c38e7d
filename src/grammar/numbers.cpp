#include "grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/error.h"

namespace millrace::grammar {
namespace {

using Rule = Grammar::Rule;
/// A number in units of its last decimal place.
using Units = __int128;

constexpr int most_places = 17;
constexpr int most_whole_digits = 19;

Units power_of_ten(int exponent) { return exponent == 0 ? 1 : 10 * power_of_ten(exponent - 1); }

std::string decimal(double number) {
    std::array<char, 400> digits{};
    return {digits.data(),
            std::to_chars(digits.data(), digits.data() + digits.size(), number, std::chars_format::fixed).ptr};
}

int places_of(const Json& number) {
    const std::string text = decimal(*number.number());
    return text.contains('.') ? static_cast<int>(text.size() - text.find('.') - 1) : 0;
}

/// Rounded up or down to `places`.
Units units_of(double number, int places, bool upward) {
    const std::string text = decimal(std::min(std::abs(number), 1e19));
    const size_t point = std::min(text.find('.'), text.size());
    Units units = 0;
    for (size_t index = 0; index <= point + places; ++index) {
        if (index != point) units = units * 10 + (index < text.size() ? text[index] - '0' : 0);
    }
    if (text.size() > point + places + 1 && upward == (number > 0)) ++units;
    return number < 0 ? -units : units;
}

/// The last value that a bound admits, also once it has been read into a double.
Units edge_of(const NumberLimits::Bound& bound, int places) {
    const int inward = !bound.is_exclusive ? 0 : bound.is_upper ? -1 : 1;
    if (bound.value->integer() && (places == 0 || inward == 0))
        return *bound.value->integer() * power_of_ten(places) + inward;
    const double value = *bound.value->number();
    return units_of(inward == 0 ? value : std::nextafter(value, inward * HUGE_VAL), places, !bound.is_upper);
}

/// Writes the multiples of a divisor that lie in a range, digit by digit.
class DigitRules {
public:
    DigitRules(Grammar& grammar, int places, int divisor) : grammar_(grammar), places_(places), divisor_(divisor) {}

    Rule between(Units low, Units high) {
        Grammar::Rules lengths;
        for (int digits = places_ + 1; digits <= places_ + most_whole_digits; ++digits) {
            const Units first = std::max(low, digits == places_ + 1 ? 0 : power_of_ten(digits - 1));
            lengths.push_back(tail(digits, first, std::min(high, power_of_ten(digits) - 1), 0));
        }
        return grammar_.choice(lengths);
    }

private:
    /// The last `digits` digits, which must read from `low` to `high`, after some that left `remainder`.
    Rule tail(int digits, Units low, Units high, int remainder) {
        if (low > high) return Grammar::nothing;
        const auto key = std::tuple(digits, low, high, remainder);
        if (const auto known = known_.find(key); known != known_.end()) return known->second;
        const bool may_end = digits <= places_ && low == 0 && remainder * power_of_ten(digits) % divisor_ == 0;
        std::map<Rule, std::string> digits_before;
        for (int digit = 0; digits > 0 && digit < 10; ++digit) {
            const Units weight = power_of_ten(digits - 1);
            const Rule rest = tail(digits - 1, std::max<Units>(low - digit * weight, 0),
                                   std::min(high - digit * weight, weight - 1), (remainder * 10 + digit) % divisor_);
            digits_before[rest] += static_cast<char>('0' + digit);
        }
        digits_before.erase(Grammar::nothing);
        Grammar::Rules forms;
        for (const auto& [rest, letters] : digits_before)
            forms.push_back(grammar_.sequence({digit_rule(letters), rest}));
        const Rule more = grammar_.sequence({grammar_.literal(digits == places_ ? "." : ""), grammar_.choice(forms)});
        return known_[key] = may_end ? grammar_.optional(more) : more;
    }

    Rule digit_rule(const std::string& letters) {
        const auto [known, is_new] = digit_rules_.try_emplace(letters);
        return is_new ? known->second = grammar_.any_of(letters) : known->second;
    }

    Grammar& grammar_;
    int places_;
    int divisor_;
    std::map<std::tuple<int, Units, Units, int>, Rule> known_;
    std::map<std::string, Rule> digit_rules_;
};

Rule any_number(Grammar& g) {
    const Rule digit = g.bytes('0', '9');
    const Rule whole =
        g.choice({g.literal("0"), g.sequence({g.bytes('1', '9'), g.repeat(digit, 0, most_whole_digits - 2)})});
    const Rule fraction = g.sequence({g.literal("."), g.repeat(digit, 1, most_places)});
    const Rule exponent = g.sequence({g.any_of("eE"), g.optional(g.any_of("+-")), g.repeat(digit, 1, 2)});
    return g.sequence({g.optional(g.literal("-")), whole, g.optional(fraction), g.optional(exponent)});
}

int places_for(const NumberLimits& limits) {
    constexpr int usual_places = 9;
    int places = 0;
    for (const Json* divisor : limits.divisors) places = std::max(places, places_of(*divisor));
    require<UsageError>(places <= most_places && (places == 0 || !limits.is_whole), "this multipleOf is not supported");
    if (limits.is_whole || !limits.divisors.empty()) return places;
    for (const NumberLimits::Bound& bound : limits.bounds) places = std::max(places, places_of(*bound.value) + 1);
    return std::clamp(places, usual_places, most_places);
}

}  // namespace

bool NumberLimits::admit(double number) const {
    const auto holds = [&](const Bound& bound) {
        const double edge = *bound.value->number();
        return number == edge ? !bound.is_exclusive : (number < edge) == bound.is_upper;
    };
    const auto divides = [&](const Json* divisor) { return std::fmod(number / *divisor->number(), 1) == 0; };
    return (!is_whole || std::floor(number) == number) && std::ranges::all_of(bounds, holds) &&
           std::ranges::all_of(divisors, divides);
}

Rule number_rule(Grammar& grammar, const NumberLimits& limits) {
    constexpr int largest_divisor = 1000;
    if (!limits.is_whole && limits.bounds.empty() && limits.divisors.empty()) return any_number(grammar);
    const int places = places_for(limits);
    Units high = INT64_MAX * power_of_ten(places);
    Units low = -high;
    for (const NumberLimits::Bound& bound : limits.bounds) {
        if (bound.is_upper) {
            high = std::min(high, edge_of(bound, places));
        } else {
            low = std::max(low, edge_of(bound, places));
        }
    }
    int divisor = 1;
    for (const Json* given : limits.divisors) {
        divisor = std::lcm(
            divisor, static_cast<int>(std::min<Units>(units_of(*given->number(), places, true), largest_divisor + 1)));
        require<UsageError>(divisor <= largest_divisor, "a multipleOf of more than ", largest_divisor,
                            " units of its last digit is not supported");
    }
    DigitRules digits(grammar, places, divisor);
    const Rule negative = grammar.sequence({grammar.literal("-"), digits.between(std::max<Units>(-high, 1), -low)});
    return grammar.choice({negative, digits.between(std::max<Units>(low, 0), high)});
}

}  // namespace millrace::grammar
