"""Tests of the simulator and its checker."""
