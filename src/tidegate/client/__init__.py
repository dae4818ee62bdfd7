"""The other end of HTTP: measuring, checking and talking to a server, ours or any OpenAI-compatible one."""
