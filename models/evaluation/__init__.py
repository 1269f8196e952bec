"""Scores of saliency maps against masks."""
