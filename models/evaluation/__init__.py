"""Scores of saliency maps against masks, and of edge maps against boundaries."""
