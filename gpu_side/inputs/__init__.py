"""Freezes a call: splits its batch, captures its code and shared values, copies its tensors."""
