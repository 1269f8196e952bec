"""Maps for photos and videos."""
