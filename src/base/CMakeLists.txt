millrace_room(base LINKS ${CMAKE_DL_LIBS})
