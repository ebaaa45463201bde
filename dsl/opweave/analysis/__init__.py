"""What the compiler knows about a traced op. Private."""
