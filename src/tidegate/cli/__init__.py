"""Commands, and other servers' flags translated to our settings."""
