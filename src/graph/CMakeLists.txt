millrace_room(graph USES base quant device)
