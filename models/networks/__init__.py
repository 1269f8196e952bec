"""The networks of the papers, and the parts that they share."""
