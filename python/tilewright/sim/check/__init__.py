"""The checker: happens-before clocks, shadow memory and the rules that make findings."""
