# llama.cpp, which the tests and benchmarks compare Millrace with.
channels: [conda-forge]
dependencies:
  - llama.cpp=9222
