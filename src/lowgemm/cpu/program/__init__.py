"""Programs: lists of jobs that run in one native call, with sizes that the call supplies."""
