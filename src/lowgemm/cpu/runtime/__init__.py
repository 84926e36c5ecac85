"""Describing a job, cutting it into tasks and running them. It touches no Python object."""
