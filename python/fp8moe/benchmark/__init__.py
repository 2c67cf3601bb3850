"""What `fp8moe bench`, the demo and the scripts in bench/ are made of. None of it is public."""
