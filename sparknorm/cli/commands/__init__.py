"""One file for each command. `app` declares their flags."""
