"""Files that never change, and the snapshots that list them. It knows no table by name."""
