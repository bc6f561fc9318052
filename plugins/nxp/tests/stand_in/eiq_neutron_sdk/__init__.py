"""Stands in for NXP's SDK in tests. It gives a model of the right form, whose microcode does nothing."""
