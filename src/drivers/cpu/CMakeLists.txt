millrace_room(drivers_cpu USES base device)
