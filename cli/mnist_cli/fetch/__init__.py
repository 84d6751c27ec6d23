"""`fetch`: its flags."""
