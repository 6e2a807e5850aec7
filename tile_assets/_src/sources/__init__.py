"""Finding, reading and validating npz files, and making synthetic ones."""
