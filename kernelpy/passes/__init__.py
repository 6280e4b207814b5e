"""Each pass returns a new program and leaves its input as it was. `pipeline` lists them in order."""
