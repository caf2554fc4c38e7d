if(NOT EMSCRIPTEN)
    find_package(CURL 7.85 REQUIRED)
    find_package(OpenSSL REQUIRED COMPONENTS Crypto)
    set(network CURL::libcurl OpenSSL::Crypto)
endif()
set(NOT_IN_BROWSER hub/ fetch local_models store
    "convert/(convert|decoders|encoders|famil|gemmas|hybrids|mixtures|retrieval|tokenizer|vision|vocabulary)")
millrace_component(formats USES base quant LINKS ${network})
