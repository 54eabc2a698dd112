"""The NDIF engine: the client, and the code that runs on the server."""
