# engine.js and engine.wasm, which web/worker.js runs.
millrace_sources(sources)
add_executable(engine ${sources})
target_link_libraries(engine PRIVATE millrace_capi embind workerfs.js)
# Without -O2 the JavaScript keeps its assertions, and with it binaryen would take minutes.
target_link_options(engine PRIVATE -O1 -sASSERTIONS=0 --no-entry -sMODULARIZE -sEXPORT_ES6 -sENVIRONMENT=worker
    -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=4GB -sDYNAMIC_EXECUTION=0 -sEXPORTED_RUNTIME_METHODS=FS,WORKERFS
    LINKER:--strip-all)
