#pragma once

#include <windows.h>
// It must come after windows.h.
#include <sddl.h>

#include <string>
#include <string_view>

/// Between our text and errors, and Windows'.
namespace millrace::os::win32 {

std::wstring wide(std::string_view text);
std::string narrow(std::wstring_view text);

/// Of a C runtime's file descriptor.
HANDLE handle_of(int file);

/// In the form that has no limit on its length.
std::wstring native_path(const std::string& path);
/// The reverse, with forward slashes.
std::string plain_path(std::wstring_view native);

/// Fails with "cannot ACTION PATH" and the thread's last error.
void check(bool succeeded, std::string_view action, std::string_view path);

}  // namespace millrace::os::win32
