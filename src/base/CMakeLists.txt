find_package(nlohmann_json REQUIRED)
set(NOT_IN_BROWSER interrupt_flag library stop_signal terminal)
millrace_component(base LINKS ${CMAKE_DL_LIBS} nlohmann_json::nlohmann_json)
if(EMSCRIPTEN)
    # See web/threads.cpp.
    set(replaced create join detach mutex_lock mutex_trylock mutex_unlock cond_wait cond_timedwait cond_signal
        cond_broadcast)
    list(TRANSFORM replaced PREPEND pthread_)
    list(APPEND replaced nanosleep sched_yield fdatasync)
    list(TRANSFORM replaced PREPEND LINKER:--wrap=)
    target_link_options(millrace_base INTERFACE ${replaced} -sJSPI -sJSPI_EXPORTS=millrace_run_thread)
endif()
