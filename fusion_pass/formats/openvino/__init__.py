"""OpenVINO: reading, editing, saving and compiling a model, and its targets."""
