"""The thin layer between Python objects and jobs: all code that knows CPython lives here."""
