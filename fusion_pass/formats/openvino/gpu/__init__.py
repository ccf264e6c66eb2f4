"""Fits the OpenCL kernel to a device and to one op, as a layer of the GPU plugin."""
