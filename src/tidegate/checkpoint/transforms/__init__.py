"""Changes a model before it is loaded: sharding, conversion to 8 bits, YaRN, and a file's conventions."""
