"""Packers, tiles, epilogues and their drivers, each written once for every instruction set."""
