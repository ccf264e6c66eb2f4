"""Runs and alters OpenVINO models for verification."""
