"""The 128 bytes of a tensor map: their layout, their rules, and the driver's encoders."""
