"""The operations on measured values. Each is one class."""
