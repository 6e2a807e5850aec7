"""The only code that knows a disk from a bucket. `backend` lists what each must do."""
