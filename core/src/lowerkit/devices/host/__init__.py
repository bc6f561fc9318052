"""This host as a device, with the worker process in which it runs programs that may crash."""
