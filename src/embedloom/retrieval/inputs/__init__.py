"""Logs, requests, item attributes and user features, through the readers of `embedloom.data`."""
