#pragma once

#include "server/dialect.h"
#include "server/fields.h"
#include "server/reply_grammar.h"
#include "text/chat.h"

/// The parts of a chat request, as OpenAI's API describes them.
namespace millrace::server {

std::vector<Message> read_messages(const Field& messages);

/// The tools that a reply may call, after `tool_choice`.
std::vector<Tool> read_tools(const Field& body);

Demands read_demands(const Field& body);

/// `chat_template_kwargs` and `reasoning_effort`, as a JSON object for that template.
std::string read_template_arguments(const Field& body, std::string_view template_source);

}  // namespace millrace::server
