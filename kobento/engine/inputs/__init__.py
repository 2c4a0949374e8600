"""Turns a request into the prompt ids and limits of a job."""
