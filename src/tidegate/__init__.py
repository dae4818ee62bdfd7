"""An inference engine and server for the Laguna models."""
