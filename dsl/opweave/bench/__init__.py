"""What `opweave bench` measures. Private."""
