"""The ways of multiplying. Each is written once, for every `Dot`."""
