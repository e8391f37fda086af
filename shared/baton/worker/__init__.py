"""An engine behind a socket: commands, health, metrics and drain."""
