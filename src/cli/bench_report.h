#pragma once

#include <string>
#include <vector>

#include "engine/memory.h"

namespace millrace::cli {

/// Reading a prompt, or generating, with `depth` tokens already in each sequence.
struct BenchTest {
    int prompt = 0;
    int generated = 0;
    int depth = 0;
    int sequences = 1;
    std::vector<double> rates;  ///< tokens a second of all sequences together, for each repeat

    /// As llama-bench has it: "tg128 @ d8192".
    std::string name() const;
};

struct BenchMemory {
    engine::Footprint estimate;
    // 0 on the CPU:
    size_t peak_allocated = 0;
    size_t taken = 0;  ///< by the driver's account
};

/// What holds for all the tests of a run.
struct BenchSetting {
    std::string model;
    std::string devices;
    double load_seconds = 0;         ///< from the program's start
    double first_token_seconds = 0;  ///< likewise
    std::vector<BenchMemory> memory;
};

std::string markdown_heading();
std::string markdown_row(const BenchSetting& setting, const BenchTest& test);
std::string bench_json(const BenchSetting& setting, const std::vector<BenchTest>& tests);
/// Lines about start-up and memory.
std::vector<std::string> bench_summary(const BenchSetting& setting);

}  // namespace millrace::cli
