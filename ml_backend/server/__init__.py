"""The HTTP server. No other package imports Flask."""
