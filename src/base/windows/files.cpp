#include <fcntl.h>
#include <io.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/platform.h"
#include "base/system.h"
#include "base/windows/win32.h"

namespace millrace::os {
namespace {

using win32::check;
using win32::handle_of;
using win32::native_path;

using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;

/// As on other systems, an open file can be read, written, renamed and deleted by others. Null on failure.
Handle open(const std::string& path, DWORD access, DWORD creation = OPEN_EXISTING, void* permissions = nullptr) {
    SECURITY_ATTRIBUTES attributes{sizeof attributes, permissions, FALSE};
    HANDLE file = CreateFileW(native_path(path).c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                              &attributes, creation, access == 0 ? FILE_FLAG_BACKUP_SEMANTICS : 0, nullptr);
    return {file == INVALID_HANDLE_VALUE ? nullptr : file, CloseHandle};
}

using Permissions = std::unique_ptr<void, decltype(&LocalFree)>;

/// For this user and the system alone, whatever the folder would hand down.
Permissions private_permissions(std::string_view path) {
    HANDLE opened = nullptr;
    check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &opened), "write", path);
    const Handle token(opened, CloseHandle);
    struct {
        TOKEN_USER user;
        std::array<std::byte, SECURITY_MAX_SID_SIZE> room;
    } found{};
    DWORD size = 0;
    char* user = nullptr;
    check(GetTokenInformation(opened, TokenUser, &found, sizeof found, &size) &&
              ConvertSidToStringSidA(found.user.User.Sid, &user),
          "write", path);
    const std::string rules = cat("D:P(A;;FA;;;", user, ")(A;;FA;;;SY)");
    LocalFree(user);
    void* permissions = nullptr;
    check(ConvertStringSecurityDescriptorToSecurityDescriptorA(rules.c_str(), SDDL_REVISION_1, &permissions, nullptr),
          "write", path);
    return {permissions, LocalFree};
}

/// To ask about a file or a folder.
Handle look_at(const std::string& path) {
    Handle file = open(path, 0);
    check(file != nullptr, "read", path);
    return file;
}

int descriptor_of(Handle file, int flags, std::string_view action, std::string_view path) {
    check(file != nullptr, action, path);
    const int number = _open_osfhandle(reinterpret_cast<intptr_t>(file.get()), flags | O_BINARY);
    system::check(number >= 0, action, path);
    std::ignore = file.release();
    return number;
}

system::FileStatus summary_of(HANDLE file) {
    constexpr int64_t ticks_before_1970 = 116'444'736'000'000'000;
    const auto nanoseconds = [](LARGE_INTEGER time) { return std::max(time.QuadPart - ticks_before_1970, 0LL) * 100; };
    FILE_BASIC_INFO basic{};
    FILE_STANDARD_INFO standard{};
    if (!GetFileInformationByHandleEx(file, FileBasicInfo, &basic, sizeof basic) ||
        !GetFileInformationByHandleEx(file, FileStandardInfo, &standard, sizeof standard))
        return {};
    return {GetFileType(file) == FILE_TYPE_DISK && !standard.Directory,
            static_cast<uint64_t>(standard.EndOfFile.QuadPart), nanoseconds(basic.LastWriteTime),
            nanoseconds(basic.ChangeTime)};
}

/// Of the entry itself, if it is a link.
DWORD attributes_of(const std::string& path) { return GetFileAttributesW(native_path(path).c_str()); }

bool is_own_folder(DWORD attributes) {
    return (attributes & (FILE_ATTRIBUTE_DIRECTORY | FILE_ATTRIBUTE_REPARSE_POINT)) == FILE_ATTRIBUTE_DIRECTORY;
}

}  // namespace

system::FileStatus system::status_of(const std::string& path) { return summary_of(look_at(path).get()); }
system::FileStatus system::status_of(int file) { return summary_of(handle_of(file)); }

bool system::link(const std::string& from, const std::string& to) {
    return CreateHardLinkW(native_path(to).c_str(), native_path(from).c_str(), nullptr);
}

void system::sync(int file, std::string_view path) { check(_commit(file) == 0, "write", path); }
void system::truncate(int file, std::string_view path) { check(_chsize_s(file, 0) == 0, "write", path); }

bool system::read_at(int file, uint64_t offset, std::span<char> into) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    DWORD count = 0;
    return ReadFile(handle_of(file), into.data(), into.size(), &count, &place);
}

// Windows lets nobody shorten a file that is mapped, so no part of it can be gone.
std::span<const std::byte> system::map(int file, size_t size, std::atomic<bool>& /*spoiled*/, std::string_view path) {
    const Handle section(CreateFileMappingW(handle_of(file), nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
    const void* address = section ? MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, size) : nullptr;
    win32::check(address != nullptr, "map", path);
    return {static_cast<const std::byte*>(address), size};
}

void system::unmap(std::span<const std::byte> mapping) { UnmapViewOfFile(mapping.data()); }

void system::advise(std::span<const std::byte> part, bool is_needed) {
    WIN32_MEMORY_RANGE_ENTRY range{const_cast<std::byte*>(part.data()), part.size()};
    if (is_needed) {
        PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
    } else {
        VirtualUnlock(range.VirtualAddress, range.NumberOfBytes);  // Pages that are not locked leave the working set.
    }
}

std::optional<std::string> environment(const char* name) {
    const std::wstring key = win32::wide(name);
    std::wstring value(GetEnvironmentVariableW(key.c_str(), nullptr, 0), 0);
    value.resize(GetEnvironmentVariableW(key.c_str(), value.data(), value.size()));
    return value.empty() ? std::nullopt : std::optional(win32::narrow(value));
}

// Hugging Face's tools use this folder on Windows too.
std::string user_cache_folder() {
    if (const auto folder = environment("XDG_CACHE_HOME")) return *folder;
    const auto home = home_folder();
    require(home.has_value(), "this user has no home folder; set USERPROFILE or XDG_CACHE_HOME");
    return *home + "/.cache";
}

std::string cache_folder() {
    const auto local = environment("XDG_CACHE_HOME") ? std::nullopt : environment("LOCALAPPDATA");
    return (local ? *local : user_cache_folder()) + "/millrace";
}

bool exists(const std::string& path) { return open(path, 0) != nullptr; }

bool is_folder(const std::string& path) {
    const DWORD attributes = attributes_of(path);
    return attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
}

uint64_t free_space(const std::string& folder) {
    ULARGE_INTEGER available{};
    check(GetDiskFreeSpaceExW(native_path(folder + '/').c_str(), &available, nullptr, nullptr), "write in", folder);
    return available.QuadPart;
}

std::string real_path(const std::string& path) {
    const Handle file = look_at(path);
    std::wstring real(GetFinalPathNameByHandleW(file.get(), nullptr, 0, 0) + 1, 0);
    real.resize(GetFinalPathNameByHandleW(file.get(), real.data(), real.size(), 0));
    // Some network and RAM disks cannot say.
    return win32::plain_path(real.empty() ? native_path(path) : real);
}

void make_folders(const std::string& path) {
    if (is_folder(path)) return;
    if (const std::string parent = parent_of(path); parent != path) make_folders(parent);
    const bool is_made = CreateDirectoryW(native_path(path).c_str(), nullptr);
    check(is_made || (GetLastError() == ERROR_ALREADY_EXISTS && is_folder(path)), "make the folder", path);
}

std::vector<std::string> list_folder(const std::string& path) {
    std::vector<std::string> names;
    if (!is_folder(path)) return names;
    WIN32_FIND_DATAW entry{};
    HANDLE first = FindFirstFileW((native_path(path + '/') + L'*').c_str(), &entry);
    if (first == INVALID_HANDLE_VALUE) {
        check(GetLastError() == ERROR_FILE_NOT_FOUND, "list", path);
        return names;
    }
    const Handle search(first, FindClose);
    do {
        const std::wstring_view name = entry.cFileName;
        if (name != L"." && name != L"..") names.push_back(win32::narrow(name));
    } while (FindNextFileW(search.get(), &entry));
    check(GetLastError() == ERROR_NO_MORE_FILES, "list", path);
    std::ranges::sort(names);
    return names;
}

void remove(const std::string& path) {
    const DWORD attributes = attributes_of(path);
    if (attributes == INVALID_FILE_ATTRIBUTES) return;
    if (is_own_folder(attributes)) {
        for (const std::string& name : list_folder(path)) remove(cat(path, '/', name));
    }
    const auto erase = (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0 ? RemoveDirectoryW : DeleteFileW;
    check(erase(native_path(path).c_str()), "delete", path);
}

void rename(const std::string& from, const std::string& to) {
    check(MoveFileExW(native_path(from).c_str(), native_path(to).c_str(), MOVEFILE_REPLACE_EXISTING), "write", to);
}

uint64_t folder_size(const std::string& path) {
    uint64_t size = 0;
    for (const std::string& name : list_folder(path)) {
        const std::string entry = cat(path, '/', name);
        WIN32_FILE_ATTRIBUTE_DATA data{};
        if (!GetFileAttributesExW(native_path(entry).c_str(), GetFileExInfoStandard, &data)) continue;
        size += is_own_folder(data.dwFileAttributes) ? folder_size(entry)
                                                     : uint64_t{data.nFileSizeHigh} << 32 | data.nFileSizeLow;
    }
    return size;
}

Descriptor::Descriptor(const std::string& path, int flags)
    : number_(descriptor_of(open(path, (flags & O_ACCMODE) == O_RDONLY ? GENERIC_READ : GENERIC_READ | GENERIC_WRITE,
                                 (flags & O_CREAT) != 0 ? OPEN_ALWAYS : OPEN_EXISTING),
                            flags & O_APPEND, "open", path)) {}

// Who may read a file follows from its folder here.
AtomicFile::AtomicFile(std::string path, const std::vector<std::string>& sources)
    : path_(std::move(path)), partial_path_(system::partial_path_for(path_)), named_(true) {
    require(!exists(path_) || system::status_of(path_).is_regular, "cannot write ", path_,
            ": it is not a regular file");
    // Few files on Windows may be read by everyone, so all count as private.
    const Permissions permissions =
        sources.empty() && !exists(path_) ? Permissions(nullptr, LocalFree) : private_permissions(path_);
    number_ = descriptor_of(open(partial_path_, GENERIC_WRITE, CREATE_ALWAYS, permissions.get()), 0, "write", path_);
}

AtomicFile::~AtomicFile() {
    if (number_ >= 0) _close(number_);
    if (named_) DeleteFileW(native_path(partial_path_).c_str());
}

void AtomicFile::commit() {
    system::sync(number_, path_);
    _close(std::exchange(number_, -1));
    rename(partial_path_, path_);
    named_ = false;
}

FileLock::FileLock(const std::string& path, std::string_view purpose) : file_(path, O_RDWR | O_CREAT) {
    const auto lock = [&](DWORD flags) {
        OVERLAPPED start{};
        return LockFileEx(handle_of(file_.get()), LOCKFILE_EXCLUSIVE_LOCK | flags, 0, 1, 0, &start);
    };
    if (lock(LOCKFILE_FAIL_IMMEDIATELY)) return;
    check(GetLastError() == ERROR_LOCK_VIOLATION, "lock", path);
    notice("waiting for another process that is ", purpose);
    check(lock(0), "lock", path);
}

}  // namespace millrace::os
