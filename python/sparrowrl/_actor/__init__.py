"""An actor's side of a run: following versions, and running jobs on an engine."""
