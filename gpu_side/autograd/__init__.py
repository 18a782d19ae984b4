"""Joins the results of requests to the trainer's autograd graph."""
