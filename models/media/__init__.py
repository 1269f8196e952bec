"""Finding, reading and writing images and videos."""
