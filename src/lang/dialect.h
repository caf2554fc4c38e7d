#pragma once

#include <memory>
#include <string>

#include "lang/outline.h"

namespace millrace::lang {

/// Where the C-like languages differ. In a pattern, $0 to $3 are the operands and $t is the result's type.
class Spelling {
public:
    virtual ~Spelling() = default;

    virtual std::string type(Kind kind) const = 0;
    /// Null for the spelling that the languages share.
    virtual const char* pattern(Op op, Kind kind) const = 0;
    virtual std::string declare(Kind kind, const std::string& name, bool variable) const;
    virtual std::string argument(int index) const = 0;
    /// The line before a loop that should stay rolled; null if the language has none.
    virtual const char* rolled() const { return nullptr; }
    /// Whether a branch that holds a barrier must also end with one.
    virtual bool closes_branches() const { return false; }
    /// Whether a loop that is spread over the workgroup must count alike in all its threads.
    virtual bool counts_alike() const { return false; }

    /// An index into an operand, in the form from which the driver keeps a literal that is added to it apart.
    virtual std::string before_offset(const std::string& index) const { return index; }
    virtual std::string word(const Storage& storage, const std::string& index) const = 0;
    /// What can be read or assigned as a vec4; empty if it takes four words.
    virtual std::string vec4(const Storage& storage, const std::string& index) const = 0;

    /// All before the body, which leaves `thread`, `group_x` and `group_y` defined.
    virtual std::string opening(const Outline& outline) const = 0;
};

std::unique_ptr<Spelling> wgsl(const Capabilities& capabilities);
std::unique_ptr<Spelling> opencl(const Capabilities& capabilities, bool ptx);

}  // namespace millrace::lang
