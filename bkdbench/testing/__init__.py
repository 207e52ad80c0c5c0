"""Contract checks for a plugin's tests. Each raises an AssertionError that says which promise was broken."""

from bkdbench.testing.contracts import check_attack, check_defense, check_inverter, check_victim

__all__ = ["check_attack", "check_defense", "check_inverter", "check_victim"]
