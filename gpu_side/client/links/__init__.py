"""The ways to a fleet's nodes: starting a local one, and finding and keeping remote ones."""
