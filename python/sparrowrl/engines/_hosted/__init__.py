"""Runs an engine in a child process, on the follower's own copy of the weights."""
