"""The output folder: its layout, manifest, locks and publishing steps."""
