"""Serves the fleet as one OpenAI-compatible endpoint. Only server.py needs aiohttp."""
