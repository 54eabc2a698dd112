"""The two JSON formats: their reader, models, validation and sweeps."""
