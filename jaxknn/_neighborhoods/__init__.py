"""Tables, edge lists and windows."""
