"""An inference engine and server for the Laguna models."""

__version__ = "0.1.0"
