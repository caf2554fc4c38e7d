find_package(Threads REQUIRED)
millrace_room(engine USES models text compiler check drivers LINKS Threads::Threads)
