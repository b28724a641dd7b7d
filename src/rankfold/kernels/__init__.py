"""Compiled inner loops for each device, and the threads that run them."""
