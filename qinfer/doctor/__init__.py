"""`qinfer doctor`: what this machine has, whether it works, and the setting that cures what does not."""
