"""`sparrow demo`: a hub, a trainer and two actors, each a process of its own."""
