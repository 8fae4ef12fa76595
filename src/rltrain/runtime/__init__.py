"""Where torch runs: devices, their memory, copies between them, threads and ranks."""
