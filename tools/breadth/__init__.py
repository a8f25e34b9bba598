"""Races `itc.accelerate`, with its default settings, on models that ITC was not tuned for."""
