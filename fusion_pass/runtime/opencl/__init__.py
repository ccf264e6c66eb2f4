"""Fits the OpenCL kernel to a device and to one op."""
