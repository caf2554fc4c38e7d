# The compiler for the browser.
channels: [conda-forge]
dependencies:
  - emscripten=4.0.9
