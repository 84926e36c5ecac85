"""Compiling, caching, threads, scratch memory and the entry from Python."""
