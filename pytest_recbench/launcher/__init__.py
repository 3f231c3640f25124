"""The code that runs on each host: the fork server, its handle, and a remote host's agent."""
