"""HTTP: each protocol to and from one request type and one event stream."""
