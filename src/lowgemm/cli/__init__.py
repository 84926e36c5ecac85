"""The `lowgemm` command."""
