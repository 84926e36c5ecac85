"""Threads, scratch memory and the entry from Python."""
