#include "server/chat_fields.h"

#include <algorithm>

namespace millrace::server {
namespace {

constexpr size_t most_messages = 100'000;
constexpr size_t most_tools = 1024;

std::optional<std::string> read_content(const Field& content) {
    if (!content) return std::nullopt;
    if (!content.json().array()) return content.text();
    std::string text;
    for (const Field& part : content.items(0, most_messages)) {
        const std::string type = part["type"].text();
        if (type != "refusal") part["type"].one_of("text");
        text += cat(text.empty() ? "" : "\n", part[type].text());
    }
    return text;
}

ToolCall read_call(const Field& call) {
    if (call["type"]) call["type"].one_of("function");
    const Field arguments = call["function"]["arguments"];
    return {call["id"].text(""), call["function"]["name"].text(),
            arguments.json().object() ? arguments.json().dump() : arguments.text("")};
}

Message read_message(const Field& field) {
    field.members();
    Message message{.role = field["role"].one_of("system developer user assistant tool"),
                    .content = read_content(field["content"]),
                    .reasoning = field["reasoning_content"].text(field["reasoning"].text("")),
                    .tool_call_id = field["tool_call_id"].text(""),
                    .name = field["name"].text("")};
    for (const char* key : {"audio", "function_call", "images"}) {
        if (field[key]) field[key].refuse("is not supported");
    }
    if (!message.content && message.role != "assistant") field["content"].text();
    if (const Field calls = field["tool_calls"]) {
        for (const Field& call : calls.items(0, most_messages)) message.tool_calls.push_back(read_call(call));
    }
    return message;
}

Tool read_tool(const Field& field) {
    field["type"].one_of("function");
    const Field function = field["function"];
    Tool tool{function["name"].text(), Json().set("properties", Json::Object()), function["strict"].flag()};
    const auto is_allowed = [](char byte) {
        return ((byte | 32) >= 'a' && (byte | 32) <= 'z') || (byte >= '0' && byte <= '9') ||
               std::string_view("_-.").contains(byte);
    };
    if (tool.name.empty() || tool.name.size() > 128 || !std::ranges::all_of(tool.name, is_allowed)) {
        function["name"].refuse("must be 1 to 128 letters, digits, underscores, dots or dashes");
    }
    function["description"].text("");
    if (function["parameters"]) tool.parameters = function["parameters"].members();
    return tool;
}

}  // namespace

std::vector<Message> read_messages(const Field& messages) {
    std::vector<Message> result;
    for (const Field& message : messages.items(1, most_messages)) result.push_back(read_message(message));
    return result;
}

std::vector<Tool> read_tools(const Field& body) {
    std::vector<Tool> tools;
    if (const Field list = body["tools"]) {
        for (const Field& field : list.items(0, most_tools)) {
            Tool tool = read_tool(field);
            if (std::ranges::contains(tools, tool.name, &Tool::name)) field.refuse("has the name of an earlier tool");
            tools.push_back(std::move(tool));
        }
    }
    const Field choice = body["tool_choice"];
    if (!choice) return tools;
    if (choice.json().object()) {
        choice["type"].one_of("function");
        const std::string name = choice["function"]["name"].text();
        std::erase_if(tools, [&](const Tool& tool) { return tool.name != name; });
    } else if (choice.one_of("none auto required") != "required") {
        return choice.text() == "none" ? std::vector<Tool>() : tools;
    }
    if (tools.empty()) choice.refuse("asks for a tool that is not in 'tools'");
    return tools;
}

Demands read_demands(const Field& body) {
    const Json choice = body["tool_choice"].json();
    Demands demands{.must_call = choice.object() || choice == "required",
                    .one_call = !body["parallel_tool_calls"].flag(true) || choice.object()};
    const Field format = body["response_format"];
    if (!format) return demands;
    const std::string type = format["type"].one_of("text json_object json_schema");
    format.allow_only(type == "json_schema" ? "type json_schema" : type == "json_object" ? "type schema" : "type");
    if (type == "text") return demands;
    const Field schema = type == "json_schema" ? format["json_schema"]["schema"] : format["schema"];
    demands.schema = type == "json_object" && !schema ? Json().set("type", "object") : Json(schema.members());
    return demands;
}

std::string read_template_arguments(const Field& body, std::string_view template_source) {
    const Field given = body["chat_template_kwargs"];
    Json arguments = given ? given.members() : Json::Object();
    for (const char* key : {"messages", "tools", "add_generation_prompt"}) {
        if (arguments.find(key)) given[key].refuse("belongs in the request itself");
    }
    if (const Field effort = body["reasoning_effort"]) {
        const bool is_none = effort.one_of("none minimal low medium high xhigh") == "none";
        if (template_source.contains("reasoning_effort")) {
            arguments.set("reasoning_effort", effort.text());
        } else if (template_source.contains("enable_thinking")) {
            arguments.set("enable_thinking", !is_none);
        } else if (!is_none || !Dialect::of(template_source).thought_end.empty()) {
            effort.refuse("is not supported by this model's chat template");
        }
    }
    return arguments.dump();
}

}  // namespace millrace::server
