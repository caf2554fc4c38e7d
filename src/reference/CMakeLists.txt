millrace_room(reference USES graph)
