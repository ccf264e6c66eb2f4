"""Our CPU kernel as an op of OpenVINO's CPU plugin."""
