#include "drivers/webgpu/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "base/error.h"

namespace millrace::webgpu {
namespace {

template <class Value>
Value* at(uintptr_t address) {
    return reinterpret_cast<Value*>(address);  // NOLINT(performance-no-int-to-ptr): ELF's addresses are integers
}

/// 0 if there is none. The loader has made those that are addresses absolute.
uintptr_t dynamic_entry(const link_map& library, Elf64_Sxword tag) {
    const Elf64_Dyn* entry = library.l_ld;
    while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/// Whether the loader made the page that ends here read-only, once it had filled in a library's imports.
bool is_sealed(uintptr_t page_end) {
    const auto seals = [](dl_phdr_info* library, size_t /*bytes*/, void* data) -> int {
        const uintptr_t end = *static_cast<uintptr_t*>(data);
        return std::ranges::any_of(std::span(library->dlpi_phdr, library->dlpi_phnum), [&](const Elf64_Phdr& segment) {
            const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
            return segment.p_type == PT_GNU_RELRO && start < end && end <= start + segment.p_memsz;
        });
    };
    return dl_iterate_phdr(seals, &page_end) != 0;
}

void overwrite(const link_map& library, uintptr_t slot, void* value) {
    const size_t page_bytes = sysconf(_SC_PAGESIZE);
    const uintptr_t page = slot / page_bytes * page_bytes;
    require(mprotect(at<void>(page), page_bytes, PROT_READ | PROT_WRITE) == 0, "the system forbids changing what ",
            library.l_name, " imports");
    *at<void*>(slot) = value;
    if (is_sealed(page + page_bytes)) mprotect(at<void>(page), page_bytes, PROT_READ);
}

}  // namespace

void replace_import(const void* inside, std::string_view name, void* replacement) {
    Dl_info place{};
    link_map* library = nullptr;
    require(dladdr1(inside, &place, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP) != 0,
            "no loaded library holds the code that imports ", name);
    const auto* symbols = at<const Elf64_Sym>(dynamic_entry(*library, DT_SYMTAB));
    const auto* names = at<const char>(dynamic_entry(*library, DT_STRTAB));
    bool found = false;
    for (const auto& [table, bytes] : {std::pair(DT_RELA, DT_RELASZ), std::pair(DT_JMPREL, DT_PLTRELSZ)}) {
        const std::span relocations(at<const Elf64_Rela>(dynamic_entry(*library, table)),
                                    dynamic_entry(*library, bytes) / sizeof(Elf64_Rela));
        for (const Elf64_Rela& relocation : relocations) {
            if (names + symbols[ELF64_R_SYM(relocation.r_info)].st_name != name) continue;
            overwrite(*library, library->l_addr + relocation.r_offset, replacement);
            found = true;
        }
    }
    require(found, library->l_name, " does not import ", name);
}

}  // namespace millrace::webgpu
