"""The Dagster wiring. Only this package and the public `dagster` import Dagster."""
