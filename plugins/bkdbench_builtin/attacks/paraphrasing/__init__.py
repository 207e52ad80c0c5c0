"""What SynBkd and StyleBkd share: a small model tuned on pairs, and the checks on what it writes."""
