"""Decides which tokens a step computes, and in which blocks. It works on plain integers."""
