"""The interpreter. Written so that its source can be sent to a remote server: see docs/architecture.md."""
