"""The `tile-assets` command. Each command imports what it needs when it runs."""
