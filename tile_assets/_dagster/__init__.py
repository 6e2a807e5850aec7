"""The Dagster wiring. Only this package and `definitions` import Dagster."""
