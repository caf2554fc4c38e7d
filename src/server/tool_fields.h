#pragma once

#include "server/dialect.h"
#include "server/fields.h"
#include "server/reply_grammar.h"

namespace millrace::server {

/// What `tools`, `tool_choice` and `parallel_tool_calls` ask for, or the older `functions` and `function_call`.
struct ToolOffer {
    std::vector<Tool> callable;
    std::string shown;  ///< All tools, as a JSON list for the template; empty if none is callable.
    Demands demands;
    bool is_legacy = false;

    const char* field() const { return is_legacy ? "functions" : "tools"; }
};

ToolOffer read_tools(const Field& body);

}  // namespace millrace::server
