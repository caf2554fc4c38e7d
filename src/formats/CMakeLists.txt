millrace_room(formats USES base quant)
