"""Arrays and frames in, frames out: no paths and no I/O."""
