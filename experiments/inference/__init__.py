"""Running a model: devices, memory, packing, and translation."""
