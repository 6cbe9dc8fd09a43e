"""The parts of prefill.py."""
