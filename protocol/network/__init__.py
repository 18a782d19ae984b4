"""Addresses, keys and sockets: how a trainer and a node reach and trust each other."""
