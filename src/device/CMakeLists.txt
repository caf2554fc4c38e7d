millrace_room(device USES base)
