"""`submit`: its flags."""
