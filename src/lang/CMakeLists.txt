millrace_room(lang USES device)
