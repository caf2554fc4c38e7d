millrace_room(models USES graph formats)
