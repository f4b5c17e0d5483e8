"""From a planned call to its kernel launches: addresses, workspaces and the argument struct."""
