"""One file for each table. `registry` lists them, and the build and the assets follow from it."""
