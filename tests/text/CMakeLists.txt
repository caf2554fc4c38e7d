millrace_test(text USES text)

# Lets tests/e2e/test_templates.py compare the interpreter with jinja2.
add_executable(render_templates render/main.cpp)
target_link_libraries(render_templates PRIVATE millrace_text)
